"""What a parent's `step.call` or `step.map` asks of the ledger. Each write holds the parent's row lock."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from uuid import UUID

from celery.utils.functional import chunks
from django.db.models import Max
from django.db.models.functions import Length

from celery_resilient.core import records, workflows
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import Reason
from celery_resilient.core.identity import new_id
from celery_resilient.core.records import NewJob
from celery_resilient.core.states import CLOSED, State
from celery_resilient.core.text import digest
from celery_resilient.core.workflows import ChildFailure, FanoutOptions
from django_celery_resilient import times
from django_celery_resilient.ledger import fanouts, pending_checks, pruning, steps, transitions
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Attempt, Fanout, Job

IN_USE = (Fanout.Status.OPEN, Fanout.Status.CANCELLING, Fanout.Status.JOINED)
LOST = [state for state in fanouts.UNSUCCESSFUL if state is not State.DEAD]
"""The states of a child that cannot be replayed, because its message is gone. A replay makes it anew."""

_RESULTS_A_PAGE, _BYTES_A_PAGE = 2000, 8_000_000


def begin(job: records.Job, checkpoint: Checkpoint, options: FanoutOptions) -> workflows.Fanout | None:
    with session() as db:
        with db.atomic():
            if not steps.save(job, checkpoint):
                return None
            own = db.rows(Fanout).filter(job_id=job.id, slot=digest(checkpoint.key), status__in=IN_USE)
            fanout = own.first() or _create(db, job, checkpoint.key, options)
        found = workflows.Fanout(fanout.id.hex, fanout.depth, frozenset(), fanout.total)
        if fanout.total is not None:
            return found
        while _drop_page(db, job, fanout):
            pass
        made = frozenset(each or 0 for each in fanout.children.values_list("child_number", flat=True))
        return found._replace(made=made, lines=frozenset(filter(None, _lines_above(db, job))))


def add(job: records.Job, children: Sequence[NewJob]) -> bool:
    with session() as db, db.atomic():
        if not _lock(db, job):
            return False
        transitions.insert(children)
        if keeping := {new.child.fanout_id for new in children if new.child and new.child.keeps_result}:
            db.rows(Fanout).filter(pk__in=keeping).update(keeps_results=True)
    return True


def join(
    job: records.Job, fanout_id: str, total: int, *, cancel: bool
) -> tuple[bool, dict[int, ChildFailure]] | None:
    with session() as db, db.atomic():
        if not (parent := _lock(db, job)):
            return None
        fanout = db.rows(Fanout).get(pk=fanout_id)
        fanout.total, fanout.status = total, Fanout.Status.CANCELLING if cancel else Fanout.Status.OPEN
        steered = fanouts.steer(db, fanout, parent_is_cancelled=bool(parent["cancel_requested_at"]))
        fanout.status = Fanout.Status.JOINED if steered.has_ended else fanout.status
        fanout.save(update_fields=["total", "status"])
        if steered.needs_another_look:
            pending_checks.ask(db.alias, [fanout.job_id])
        return steered.has_ended, _failures(db, fanout) if steered.has_ended else {}


def results(fanout_id: str, after: int) -> list[tuple[int, bytes]]:
    with session() as db:
        succeeded = db.rows(Job).filter(fanout=fanout_id, state=State.SUCCEEDED, waiting_for=None)
        # In the order of the index: PostgreSQL does not see that `waiting_for` is the same in all.
        rest = succeeded.filter(child_number__gt=after).order_by("waiting_for", "child_number")
        sizes = list(rest.values_list("child_number", Length("result"))[:_RESULTS_A_PAGE])
        before = accumulate((size or 0 for _, size in sizes), initial=0)
        fitting = [
            position for (position, _), size in zip(sizes, before, strict=False) if size < _BYTES_A_PAGE
        ]
        page = (
            rest.filter(child_number__lte=fitting[-1]).values_list("child_number", "result")
            if fitting
            else ()
        )
        return [(position or 0, bytes(result or b"")) for position, result in page]


def _lock(db: Session, job: records.Job) -> dict[str, object] | None:
    """Lock the parent, unless it has another holder or was cancelled by force."""
    held = db.rows(Job).select_for_update().filter(pk=job.id, token=job.token, revoked=False)
    for row in held.values("cancel_requested_at"):
        return dict(row)
    transitions.cancel_if_revoked(db, job)
    return None


def _lines_above(db: Session, job: records.Job) -> Iterator[str | None]:
    yield job.labels.line
    parent_id = UUID(job.parent_id) if job.parent_id else None
    unclosed = db.rows(Job).exclude(state__in=CLOSED).values_list("line", "parent_id")
    while parent_id and (found := unclosed.filter(pk=parent_id).first()):
        line, parent_id = found
        yield line


def _create(db: Session, job: records.Job, key: str, options: FanoutOptions) -> Fanout:
    above = db.rows(Fanout).filter(pk__in=db.rows(Job).filter(pk=job.id).values("fanout"))
    depth = (above.values_list("depth", flat=True).first() or 0) if job.parent_id else 0
    fanout_id = new_id()
    fields = {"slot": digest(key), "step": key, "depth": depth + 1, "created_at": times.now()}
    db.rows(Fanout).create(id=fanout_id, job_id=job.id, **fields, **options._asdict())
    return db.rows(Fanout).get(pk=fanout_id)


def _drop_page(db: Session, job: records.Job, fanout: Fanout) -> int:
    """Make room for children that are to be made anew: those that never started, and those that are lost."""
    with db.atomic():
        if not _lock(db, job):
            return 0
        unreleased = fanout.children.filter(fanouts.UNRELEASED).values_list("pk", flat=True)
        lost = list(fanout.children.filter(state__in=LOST).values_list("pk", flat=True)[:BATCH])
        dropped = pruning.delete_jobs(db, [pk.hex for pk in unreleased[:BATCH]])
        return dropped + db.rows(Job).filter(pk__in=lost).update(fanout=None)


def _failures(db: Session, fanout: Fanout) -> dict[int, ChildFailure]:
    """Every failure if the step returns them, and otherwise one: a death rather than a cancellation."""
    failed = fanout.children.values_list("pk", "child_number", "task_name", "state", "letter__reason")
    if fanout.return_errors:
        found = list(failed.filter(state__in=fanouts.UNSUCCESSFUL))
    else:
        firsts = (
            list(failed.filter(state=state).order_by("child_number")[:1]) for state in fanouts.UNSUCCESSFUL
        )
        found = next(filter(None, firsts), [])
    failures = {}
    for page in chunks(iter(found), BATCH):
        attempts = db.rows(Attempt).filter(job_id__in=[pk for pk, *_ in page]).order_by()
        last = list(attempts.values("job_id").annotate(last=Max("pk")).values_list("last", flat=True))
        errors = attempts.filter(pk__in=last).values_list("job_id", "error_type", "error_message", "why")
        by_job = {pk: rest for pk, *rest in errors}
        for pk, position, task_name, state, reason in page:
            if state in (State.CANCELLED, State.PUBLISHED):
                what = (
                    "was cancelled"
                    if state == State.CANCELLED
                    else "left the ledger: no worker serves its queue"
                )
                failures[position] = ChildFailure("", "", Reason.CANCELLED, f"{task_name} {what}")
            else:
                error_type, message, why = by_job.get(pk, ("", "", ""))
                why = f"{task_name} failed: {why}"
                failures[position] = ChildFailure(error_type, message, reason or Reason.PERMANENT, why)
    return failures
