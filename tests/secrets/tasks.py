"""Jobs that put their secrets wherever they can."""

from celery import shared_task
from django.db import connection

from celery_resilient import PermanentError, Policy, ResilientTask, StepFailed, TrackedTask, step

TWICE = Policy("twice", max_attempts=2, delay=0.01, jitter="none")

QUOTES = {
    "whole": str,
    "repr": ascii,
    "start": lambda text: text[:14],
    "end": lambda text: f"...{text[-14:]}",
    "upper": str.upper,
}


def find(value):
    """The last planted string in a value."""
    if isinstance(value, str):
        return value if value.count("q") >= 2 and "zq" in value else ""
    inner = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return next(filter(None, map(find, reversed(inner))), "")


def _raise(text):
    raise PermanentError(f"refused {text}")


def _transient(text):
    raise ConnectionError(f"refused {text}")


def _cause(text):
    raise RuntimeError("the vendor said no") from ValueError(text)


def _note(text):
    error = LookupError()
    error.add_note(text)
    raise error


def _group(text):
    raise ExceptionGroup(text, [ValueError(text), ExceptionGroup("inner", [KeyError(text)])])


def _failing_row(text):
    with connection.cursor() as cursor:
        cursor.execute("CREATE TEMPORARY TABLE IF NOT EXISTS cards (number TEXT, owner TEXT NOT NULL)")
        cursor.execute("INSERT INTO cards VALUES (%s, NULL)", [text])


LEAKS = {
    "raise": lambda task, text: _raise(text),
    "transient": lambda task, text: _transient(text),
    "cause": lambda task, text: _cause(text),
    "note": lambda task, text: _note(text),
    "group": lambda task, text: _group(text),
    "failing row": lambda task, text: _failing_row(text),
    "retry": lambda task, text: task.retry(exc=ValueError(text), countdown=0, max_retries=1),
    "retry_later": lambda task, text: task.retry_later(f"not yet for {text}"),
    "step": lambda task, text: step.run("call", lambda: _transient(text)),
    "step key": lambda task, text: step.run(f"call-{text}", lambda: _transient(text)),
    "progress": lambda task, text: task.progress(1, note=text) or _raise(text),
    "result": lambda task, text: f"signed in with {text}",
}


def _label(_leak, _quote, *given, **named):
    return f"user-{find([*given, named])[-14:]}"


@shared_task(
    base=ResilientTask,
    bind=True,
    policy=TWICE,
    sensitive=["card"],
    key=_label,
    partition=_label,
    tenant_of=_label,
)
def leaks(self, leak, quote, first=None, card=None, **named):
    return LEAKS[leak](self, QUOTES[quote](find([first, card, named])))


@shared_task(base=ResilientTask, bind=True, policy=TWICE, sensitive=["vault"])
def leaks_a_step_value(self, leak, quote, key, shape, backwards):
    """The secret arrives backwards, as it would from a service: no argument has it."""
    secret = backwards[::-1]
    value = step.run(
        key, lambda: {"bare": secret, "named": {"access_token": secret}, "list": [secret]}[shape]
    )
    return LEAKS[leak](self, QUOTES[quote](find(value)))


@shared_task(base=ResilientTask)
def logs_in(backwards):
    return {"access_token": backwards[::-1]}


@shared_task(base=ResilientTask, bind=True, policy=TWICE)
def leaks_a_result(self, leak, quote, backwards):
    return LEAKS[leak](self, QUOTES[quote](find(step.call("child", logs_in.s(backwards)))))


@shared_task(base=ResilientTask, bind=True, policy=TWICE)
def leaks_a_signal(self, leak, quote):
    return LEAKS[leak](self, QUOTES[quote](find(step.wait_for("approval"))))


@shared_task(base=ResilientTask, sensitive=["iban"])
def pays(name, iban):
    _raise(f"{name} with {iban}")


@shared_task(base=TrackedTask)
def tracked(password):
    _raise(password[:14])


@shared_task(base=ResilientTask, bind=True, keep_result=True)
def sleeps(self, token, name="ann"):
    """It returns what its steps returned, and the key of the one that failed."""
    keys = step.run(f"send-{token}", lambda: [self.idempotency_key, f"receipt for {name}"])
    try:
        step.run(f"check-{token}", lambda: _raise(token))
    except StepFailed as failed:
        keys.append(failed.key)
    step.delay("rest", 60)
    return keys


@shared_task(base=ResilientTask, keep_result=True)
def echoes(value):
    return value
