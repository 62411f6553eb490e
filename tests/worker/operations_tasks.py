from celery import shared_task

from celery_resilient import PermanentError, ResilientTask, step
from tests.project import journal


@shared_task(base=ResilientTask, key=lambda name, number, password="": name)
def ship(name, number, password=""):
    """Fails until the test notes that `name` is fixed."""
    if not journal.read(f"{name} fixed"):
        raise PermanentError(f"login with {password} refused")
    journal.note(name, number=number)


@shared_task(base=ResilientTask, bind=True, key=lambda name, amount: name)
def pay(self, name, amount):
    step.run("reserve", lambda: journal.note(f"{name} reserved", key=self.idempotency_key))
    step.run("charge", lambda: journal.note(name, share=100 // amount))


@shared_task(base=ResilientTask)
def greet(name):
    journal.note(name)
