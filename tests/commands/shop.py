"""A small project's tasks, and rows of the ledger in any state."""

from celery import Celery

from celery_resilient import Breaker, Policy, ResilientTask, TrackedTask
from celery_resilient.core.identity import new_id
from celery_resilient.core.text import digest
from celery_resilient.execution import describe
from celery_resilient.execution.calls import Call
from celery_resilient.sending.interception import intercept
from django_celery_resilient import times
from django_celery_resilient.models import Circuit, DeadLetter, Job, Step
from tests.support.rows import state_columns

app = Celery("shop", set_as_current=False, fixups=[])
ERP = Policy("shop-erp", max_attempts=6, breaker=Breaker())


@app.task(
    name="shop.send",
    base=ResilientTask,
    policy=ERP,
    shared=False,
    lazy=False,
    sensitive=["card"],
    key=lambda order, **_: f"order-{order}",
)
def send(order, card=None):
    pass


@app.task(name="shop.tracked", base=TrackedTask, shared=False)
def tracked():
    pass


@app.task(name="shop.plain", shared=False)
def plain():
    pass


def jobs(count, state="waiting", *, kwargs=None, options=(), **fields):
    [(_, message, _)] = intercept(send, (7,), kwargs, {"ignore_result": True, **dict(options)})[1].messages
    labels = describe.job_of(app, "", message, send, Call((7,), kwargs or {})).labels
    labels = labels._replace(**{name: value for name, value in fields.items() if name in labels._fields})
    usual = labels._asdict() | {"lane": labels.lane, "state": state, "message": message.pack()}
    usual |= {"created_at": times.now(), "updated_at": times.now()}
    usual |= state_columns(state)
    ids = [new_id() for _ in range(count)]
    Job.objects.bulk_create(Job(id=pk, idempotency_key=pk, **usual | {"task_id": pk} | fields) for pk in ids)
    return list(Job.objects.filter(pk__in=ids).order_by("pk"))


def job(state="waiting", **fields):
    return jobs(1, state, **fields)[0]


def letters(count, job=(), **fields):
    dead = jobs(count, **{"state": "dead", "failures": 6} | dict(job))
    usual = {
        "reason": "exhausted",
        "kind": "k1",
        "error_type": "OSError",
        "created_at": times.now(),
        "died_at": times.now(),
    }
    labels = ("app", "task_id", "task_name", "queue", "policy", "partition", "key", "arguments")
    DeadLetter.objects.bulk_create(
        DeadLetter(job=each, **{name: getattr(each, name) for name in labels} | usual | fields)
        for each in dead
    )
    return list(DeadLetter.objects.filter(job__in=dead).order_by("pk"))


def letter(**fields):
    return letters(1, **fields)[0]


def steps(job, **statuses):
    now = {"started_at": times.now(), "updated_at": times.now()}
    for position, (key, status) in enumerate(statuses.items(), 1):
        Step.objects.create(
            job=job,
            slot=digest(key),
            key=key,
            kind="run",
            position=position,
            status=status,
            value='"kept-value"',
            failures=2,
            **now,
        )


def open_circuit(partition="", **fields):
    usual = {"state": "open", "due_at": times.now(30), "policy": ERP.name, "partition": partition}
    return Circuit.objects.create(id=Circuit.id_of(ERP.name, partition), **usual | fields)


def fresh(row):
    return type(row).objects.get(pk=row.pk)
