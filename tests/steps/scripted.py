"""Tasks whose bodies a test writes in place."""

from copy import copy

from celery import shared_task

from celery_resilient import Policy, ResilientTask

STEADY = Policy("steps-steady", max_attempts=3, delay=10, jitter="none")

bodies = []


@shared_task(base=ResilientTask, policy=STEADY)
def task(number):
    return bodies[number]()


def number_of(body):
    bodies.append(body)
    return len(bodies) - 1


def start(body):
    return task.delay(number_of(body))


class Service:
    """Gives each answer in turn, raising those that are errors, and then repeats the last."""

    def __init__(self, *answers):
        self.answers, self.keys = answers or (None,), []

    @property
    def calls(self):
        return len(self.keys)

    def __call__(self):
        answer = self.answers[min(self.calls, len(self.answers) - 1)]
        self.keys.append(task.idempotency_key)
        if isinstance(answer, BaseException):
            raise copy(answer)
        return answer
