"""Jobs to watch in Flower."""

from celery import shared_task

from celery_resilient import Policy, ResilientTask, step
from tests.project.journal import note, read

PATIENT = Policy("patient", max_attempts=3, delay=3600, max_delay=3600)


@shared_task(base=ResilientTask, policy=PATIENT)
def stumbles(name):
    note(name)
    if not read(f"{name} is mended"):
        raise ConnectionError("the line is down")
    return "through"


@shared_task(
    base=ResilientTask, policy=Policy("breathless", max_attempts=4, delays=[0, 0, 3600], jitter="none")
)
def stumbles_at_once(name, times):
    if note(name) <= times:
        raise ConnectionError("the line is down")


@shared_task(base=ResilientTask, policy=PATIENT)
def in_steps(how):
    if how == "sleeps":
        step.delay("cool-off", 3600)
    if how == "polls":
        step.poll("verified", lambda: False, interval=3600, max_attempts=5)
    step.run("charge", _refuse)


def _refuse():
    raise ConnectionError("the bank is down")


class Leaky(ResilientTask):
    policy = Policy("leaky", max_attempts=2, delay=0.05)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        raise RuntimeError(f"could not report {args} {kwargs}")


@shared_task(base=Leaky, sensitive=["iban"])
def signs_in(name, password=None, url=None, *, iban=None, options=None):
    """It puts its arguments in every error, and in its result."""
    given = [password, url, iban, options]
    if note(name, given=given) <= 2:
        raise ConnectionError(f"refused: {given}")
    return f"signed in with {given}"
