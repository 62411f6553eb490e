"""Jobs that are hard to run, to store or to describe."""

import base64
import hashlib
import random
import threading

from celery import shared_task

from celery_resilient import Policy, ResilientTask
from tests.project.journal import note

TWICE = Policy("twice", max_attempts=2, delay=0.05)


def noise(size):
    """Text that hardly compresses."""
    return base64.b64encode(random.Random(size).randbytes(size * 3 // 4)).decode()


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no words")


class Locked(Exception):
    def __init__(self, *, owner):
        super().__init__(owner)
        self.lock = threading.Lock()


ERRORS = {
    "nul": lambda: ValueError("a\0b"),
    "surrogate": lambda: ValueError("a\udc80b"),
    "mute": Mute,
    "unpicklable": lambda: Locked(owner="me"),
    "huge": lambda: ValueError("start " + "x " * 5_000_000 + "end"),
}


@shared_task(base=ResilientTask, policy=TWICE)
def healthy(name):
    return note(name)


@shared_task(base=ResilientTask, policy=Policy("any error", max_attempts=2, delay=0.05, on_unknown="retry"))
def raises(kind):
    error = ERRORS[kind]()
    raise error


@shared_task(base=ResilientTask, policy=TWICE)
def returns_an_object(name):
    note(name)
    return object()


@shared_task(base=ResilientTask, policy=TWICE, ignore_result=True)
def returns_noise(size):
    return noise(size)


@shared_task(base=ResilientTask, bind=True, policy=TWICE, ignore_result=True)
def weighs(self, text, name, fails=0, grows_to=0):
    if note(name, digest=digest(text)) <= fails:
        raise ConnectionError
    if grows_to:
        raise self.retry(args=[noise(grows_to), name], kwargs={})


@shared_task(base=ResilientTask, bind=True, policy=TWICE, ignore_result=True)
def inspects(self, name, value):
    request = self.request
    seen = {"value": repr(value), "tenant": request.get("tenant"), "argsrepr": request.argsrepr}
    seen |= {"queue": request.delivery_info["routing_key"], "priority": request.delivery_info["priority"]}
    if note(name, seen=seen | {"compression": request.get("compression")}) <= 2:
        raise ConnectionError


class Troubled(ResilientTask):
    """Fails in the method that the job's first argument names."""

    policy = TWICE

    def trouble(self, method, args):
        if method in args[0]:
            raise (ConnectionError if method == "before_start" else ZeroDivisionError)(method)

    def before_start(self, task_id, args, kwargs):
        self.trouble("before_start", args)

    def classify(self, error):
        self.trouble("classify", self.request.args)

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        self.trouble("on_retry", args)

    def on_success(self, retval, task_id, args, kwargs):
        self.trouble("on_success", args)

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        self.trouble("on_failure", args)

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        self.trouble("after_return", args)


@shared_task(base=Troubled, key=lambda name, fails: 1 / ("key" not in name))
def troubled(name, fails):
    if note(name) <= fails:
        raise ConnectionError(name)
    return "done"
