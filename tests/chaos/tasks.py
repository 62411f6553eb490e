"""The tasks of a chaos run. Each contender declares them with its own options."""

from celery import shared_task

from tests.chaos.plan import Job
from tests.chaos.record import perform


def work(given=(), *, job):
    inputs = [given] if isinstance(given, int) else given
    return perform(Job(*job), inputs)


def declare(contender, options, fragile=()):
    variants = {"plain": {}, "quiet": {"ignore_result": True}, "fragile": dict(fragile)}
    for name, more in variants.items():
        shared_task(name=f"{contender}.{name}", **options | more)(work)
