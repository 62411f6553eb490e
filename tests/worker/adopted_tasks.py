"""An existing project's tasks. Only `task_cls` makes them tracked, unless they name a base."""

import asyncio
import time
from datetime import date

import pydantic
from celery import Task, shared_task, signals
from celery._state import connect_on_app_finalize
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from celery.worker.request import Request

from celery_resilient import Policy, ResilientTask, TrackedTask
from tests.project.journal import note

PROMPT = Policy("adopted", max_attempts=3, delay=0.05)


def fail_at_first(name, times=1, error=ConnectionError, **fields):
    if (runs := note(name, **fields)) <= times:
        raise error(name)
    return runs


@shared_task
def ordinary(name, failures=0):
    return fail_at_first(name, failures)


@shared_task
def keep(value, name):
    note(name, value=value)


@shared_task
def echoes(**given):
    return given


@shared_task(tracked=False)
def left_alone(name):
    fail_at_first(name)


@shared_task(throws=(ValueError,), autoretry_for=(UnicodeError,), max_retries=1, default_retry_delay=0)
def ends(name, how):
    if note(name) > 1 and how == "requeue":
        return "second time"
    raise {
        "ignore": Ignore(),
        "reject": Reject("no", requeue=False),
        "requeue": Reject("later", requeue=True),
        "expected": ValueError(name),
        "expected, but retried": UnicodeError(name),
    }[how]


@shared_task(rate_limit="4/s")
def limited(name):
    note(name)


@shared_task(soft_time_limit=0.2)
def tidies_up():
    try:
        time.sleep(60)
    except SoftTimeLimitExceeded:
        return "tidied"


@shared_task(bind=True, max_retries=2)
def retries(self, name, items, mark=None, again=None):
    request = self.request
    seen = {"queue": request.delivery_info["routing_key"], "priority": request.delivery_info["priority"]}
    runs = note(name, items=items, mark=mark, retries=request.retries, tenant=request.get("tenant"), **seen)
    items.append("changed")
    if runs == 1 or again == {"countdown": 0}:
        raise self.retry(**{"countdown": 0.05} | (again or {}))
    return runs


@shared_task(autoretry_for=(KeyError,), dont_autoretry_for=(IndexError,), retry_kwargs={"countdown": 0.05})
async def retries_automatically(name):
    await asyncio.sleep(0)
    return fail_at_first(name, 2, KeyError)


@shared_task(base=ResilientTask, policy=Policy("unhurried", delay=60))
def retried_too_late(name):
    fail_at_first(name)


class Order(pydantic.BaseModel):
    due: date
    note: str | None = None


MODELS = {
    "pydantic": True,
    "pydantic_strict": False,
    "pydantic_dump_kwargs": {"exclude_none": True, "mode": "json"},
}


@shared_task(base=ResilientTask, policy=PROMPT, **MODELS)
def postpone(name: str, order: Order) -> Order:
    fail_at_first(name)
    return Order(due=order.due.replace(year=2040))


@shared_task(base=ResilientTask, policy=PROMPT, bind=True, **MODELS)
async def postpone_async(self, name: str, order: Order) -> Order:
    fail_at_first(name)
    return Order(due=order.due.replace(year=2040))


class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        note(args[0], event="before_start")

    def on_retry(self, exc, task_id, args, kwargs, einfo):
        note(args[0], event=f"on_retry {type(exc).__name__}")

    def on_success(self, retval, task_id, args, kwargs):
        note(args[0], event=f"on_success {retval}")

    def on_failure(self, exc, task_id, args, kwargs, einfo):
        note(args[0], event=f"on_failure {type(exc).__name__}")

    def after_return(self, status, retval, task_id, args, kwargs, einfo):
        note(args[0], event=f"after_return {status}")


def _hooked(self, name, last):
    note(name, event=f"body {self.request.retries}")
    if not self.request.retries:
        raise self.retry(exc=OSError(), countdown=0)
    if last == "fails":
        raise KeyError
    return "done"


plain_hooked = shared_task(base=Hooked, bind=True, name="hooked.plain")(_hooked)
tracked_hooked = shared_task(base=type("Both", (Hooked, TrackedTask), {}), bind=True, name="hooked.tracked")(
    _hooked
)


class CallsSuper(Task):
    def __call__(self, *args, **kwargs):
        note(f"{args[0]} base")
        return super().__call__(*args, **kwargs)


class CallsRun(Task):
    def __call__(self, *args, **kwargs):
        note(f"{args[0]} base")
        return self.run(*args, **kwargs)


class Prepares(Task):
    def before_start(self, task_id, args, kwargs):
        note(f"{args[0]} base")


class Labels(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, kwargs, headers={"tenant": "acme"}, **options)

    def before_start(self, task_id, args, kwargs):
        note(f"{args[0]} base", tenant=self.request.tenant)


class SendsByName(Prepares):
    def apply_async(self, args=None, kwargs=None, **options):
        return self.app.send_task(self.name, args, kwargs, **options)


class Watchful(Request):
    def on_accepted(self, pid, time_accepted):
        note(f"{self.args[0]} base")
        super().on_accepted(pid, time_accepted)

    def on_failure(self, exc_info, send_failed_event=True, return_ok=False):
        note(f"{self.args[0]} on_failure", error=exc_info.type.__name__)
        super().on_failure(exc_info, send_failed_event=send_failed_event, return_ok=return_ok)


class Watched(Task):
    Request = Watchful


def _blip_then_bug(self, name):
    runs = note(name, task_id=self.request.id)
    if runs < 3:
        raise (ConnectionError, KeyError)[runs - 1]
    return runs


ON_BASES = {
    name: shared_task(base=type("Both", bases, {}), bind=True, policy=PROMPT, name=name)(_blip_then_bug)
    for own in (CallsSuper, CallsRun, Prepares, Labels, SendsByName, Watched)
    for name, bases in (
        (f"{own.__name__} first", (own, ResilientTask)),
        (f"{own.__name__} last", (ResilientTask, own)),
    )
}


class Report(ResilientTask):
    name = "class-based"
    policy = PROMPT

    def key(self, name):
        return f"report {name}"

    def run(self, name):
        return fail_at_first(name)


# A class is bound to one app, so each app gets a subclass of its own.
connect_on_app_finalize(lambda app: app.register_task(type("Report", (Report,), {})()))


def _note_signal(event):
    def receive(sender, request=None, **fields):
        if sender.name.startswith("hooked."):
            note((request or sender.request).args[0], event=event)

    return receive


@signals.worker_init.connect
def _rig_worker(sender, **_):
    if __name__ in sender.app.conf.include:
        for event in ("task_prerun", "task_retry", "task_success", "task_failure", "task_postrun"):
            getattr(signals, event).connect(_note_signal(event), weak=False)
