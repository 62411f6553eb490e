"""One adding task that misbehaves on request, and traps that kill a process as it publishes."""

import os
import signal
from unittest import mock

from celery import chord, group, shared_task, signals
from kombu import Producer

from celery_resilient import Policy, ResilientTask
from tests.project.journal import note, read
from tests.support.stack import eventually

BRISK = Policy("brisk", max_attempts=3, delay=0.05, jitter="none")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def total(values):
    return sum(total(value) if isinstance(value, list) else value for value in values)


@shared_task(base=ResilientTask, bind=True, policy=BRISK)
def add(self, *values, name, script=()):
    """`script` says what each run does in place of adding."""
    runs = note(name, values=values)
    action = script[runs - 1] if runs <= len(script) else None
    if action in ("wait", "wait, then bug"):
        eventually(lambda: read(f"{name} may go on"))
    if action in ("bug", "wait, then bug"):
        raise KeyError(name)
    if action == "outage":
        raise ConnectionError(name)
    if action == "crash":
        die()
    if action == "snooze":
        self.snooze(3600)
    return total(values)


@shared_task(base=ResilientTask, policy=BRISK)
def total_of(*values):
    return total(values)


@shared_task
def plain_add(*values, name):
    note(name, values=values)
    return total(values)


@shared_task(base=ResilientTask, policy=BRISK)
def errback(request, error, traceback, *, name):
    note(name, task_id=request.id, error=type(error).__name__)


@shared_task(base=ResilientTask, policy=BRISK)
def queued_errback(task_id):
    """Celery sends it as a message only because it takes one argument."""
    note(f"errback of {task_id}")


@shared_task(base=ResilientTask, bind=True, policy=BRISK)
def replaced(self, value, *, name, by):
    note(name)
    first, second = add.s(value, 1, name=f"{name} 1", script=["outage"]), add.s(10, name=f"{name} 2")
    forms = {
        "task": first,
        "chain": first | second,
        "group": group(first, second),
        "chord": chord([first], second),
    }
    return self.replace(forms[by])


def doubling():
    """Publish twice each message with "twice" in its arguments."""
    publish = Producer.publish

    def publish_twice(producer, body, **options):
        if "twice" in (options.get("headers") or {}).get("kwargsrepr", ""):
            publish(producer, body, **options)
        return publish(producer, body, **options)

    return mock.patch.object(Producer, "publish", publish_twice)


def set_trap(moment, name):
    """Kill, once, the process that sends the task of that name, "before" or "after" it has."""
    note(f"trap {moment} {name}")


def sprung(moment, name):
    return len(read(f"trap {moment} {name}")) == 2


def _trap(moment):
    def spring(sender, body, **_):
        trap = f"trap {moment} {body[1].get('name', sender)}"
        if len(read(trap)) == 1:
            note(trap)
            die()

    return spring


def _hurry(sender, **_):
    """Celery looks for the jobs of dead children only every five seconds."""
    sender.timer.call_repeatedly(0.1, sender.pool.maintain_pool)


@signals.worker_init.connect
def _rig_worker(sender, **_):
    if __name__ in sender.app.conf.include:
        doubling().start()
        signals.before_task_publish.connect(_trap("before"), weak=False)
        signals.after_task_publish.connect(_trap("after"), weak=False)
        signals.worker_ready.connect(_hurry)
