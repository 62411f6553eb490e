"""Unique and debounced jobs: merging a call into the job that stands, and letting one job of a key run.

Each decision is a short transaction that first locks the key's row. A call that cannot take that lock, as in
its caller's transaction, is stored as a job marked `unmerged`. Whoever locks the key next merges it, and
that is at the latest the worker that is about to start a job of the key.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db.models import F, QuerySet

from celery_resilient.core import records
from celery_resilient.core.decision import Cause
from celery_resilient.core.encryption import MissingKey
from celery_resilient.core.message import Message
from celery_resilient.core.records import NewJob, Uniqueness
from celery_resilient.core.states import EXECUTING, PENDING, State
from django_celery_resilient import times
from django_celery_resilient.ledger import fleet, transitions
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Row, Session
from django_celery_resilient.models import Attempt, Duplicates, Job, Step, UniqueKey

_LOOK_AGAIN_AFTER = 1.0
_FROM_THE_ARGUMENTS = ("arguments", "key", "partition")


class _Call(NamedTuple):
    """What a debounced job takes over from a later call."""

    rule: Uniqueness
    message: bytes
    labels: dict[str, object]
    due_at: datetime
    expires_at: datetime | None


def add(new: NewJob) -> str:
    """Store the job unless another one stands for it, and return the task id of the job that stands."""
    job, rule = new.job, new.job.uniqueness
    assert rule
    with _locked(rule.key) as key:
        key.merge_stored()
        labels = {name: getattr(job.labels, name) for name in _FROM_THE_ARGUMENTS}
        expires_at = times.moment(job.progress.expires_at)
        call = _Call(rule, new.message or b"", labels, times.moment(new.due_at), expires_at)
        if (standing := key.standing(rule)) and key.absorb(standing, 1, call):
            return standing.task_id
        transitions.insert([new])
        key.note_waiting(UUID(job.id))
        return job.labels.task_id


def merge(jobs: Sequence[records.Job]) -> None:
    """Merge jobs that have been committed into those that stand for them. The others are left as they are."""
    for key_id in {job.uniqueness.key for job in jobs if job.uniqueness}:
        with session() as db:
            is_merged = not db.rows(Job).filter(unmerged=key_id).exists()
        if not is_merged:
            with _locked(key_id) as key:
                key.merge_stored()


def admit(job: records.Job) -> bool:
    """Let a claimed job start. False if it is a duplicate, has been put off, or must wait for its twin."""
    assert job.uniqueness
    with _locked(job.uniqueness.key) as key:
        row = key.jobs(job.id).filter(token=job.token)
        if (own := row.select_for_update().only("uniqueness", "revoked").first()) is None:
            return False
        if own.revoked:
            transitions.cancel(row)
            return False
        # Its worker's batch may have recorded the start already.
        row.update(started_at=(started_at := times.moment(job.progress.started_at)))
        if _key_of(own) != key.id:  # It was stored without its task's code, or with other arguments.
            transitions.release_twins(key.db.alias, [_key_of(own)])
            has_run = started_at and _has_history(key.db, job.id)
            row.update(uniqueness=job.uniqueness.pack(), unmerged=None if has_run else key.id)
        key.merge_stored()
        return row.exists() and key.start(UUID(job.id))


def _has_history(db: Session, job_id: str) -> bool:
    """Whether the job has an attempt or a step. A recorded start may be only a crash before its admission."""
    return any(db.rows(model).filter(job_id=job_id).exists() for model in (Attempt, Step))


@contextmanager
def _locked(key_id: str) -> Iterator["_Key"]:
    with session() as db:
        is_outermost = not db.connection.in_atomic_block
        with db.atomic():
            if is_outermost and not db.own and db.vendor == "postgresql":
                db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # The project's may be stricter.
            db.insert_or_lock(Row(UniqueKey, {"id": key_id}))
            yield (key := _Key(db, db.rows(UniqueKey).get(pk=key_id)))
            for policy, count in key.dropped.items():  # Last, because all keys of a policy share this row.
                fleet.add_to_minute(db, policy, {"dropped": count})


class _Key:
    """A key whose row is locked. No job of the key can start meanwhile."""

    def __init__(self, db: Session, row: UniqueKey) -> None:
        self.db, self.id, self._row = db, row.id, row
        self.dropped: Counter[str] = Counter()

    def jobs(self, *ids: UUID | str) -> QuerySet[Job]:
        return self.db.rows(Job).filter(pk__in=ids).defer("message", "result")

    def standing(self, rule: Uniqueness) -> Job | None:
        """The job that makes a new call a duplicate."""
        if (waiting := self._job(self._row.waiting)) and _will_run(waiting):
            return waiting
        if (started := self._job(self._row.started)) is None:
            return None
        if _will_run(started):
            is_fresh = not (_has_begun(started) or started.replays)  # A gate stopped it before its body.
            return started if is_fresh or not rule.until_started else None
        succeeded = (started.outcome or started.state) == State.SUCCEEDED
        is_remembered = rule.remember and started.updated_at > times.now(-rule.remember)
        return started if succeeded and is_remembered else None

    def note_waiting(self, job_id: UUID) -> None:
        self.jobs(job_id).update(unmerged=None)
        self._row.waiting = job_id
        self._row.started = None if self._row.started == job_id else self._row.started
        self._row.save(force_update=True)

    def merge_stored(self) -> None:
        """Merge the key's unmerged jobs that have been committed."""
        # Read first, because on MySQL a locking read of this index would wait for callers' transactions.
        ids = list(self.db.rows(Job).filter(unmerged=self.id).order_by().values_list("pk", flat=True))
        for start in range(0, len(ids), BATCH):
            locked = list(self.db.unlocked(self.jobs(*ids[start : start + BATCH])))
            self.jobs(*(job.pk for job in locked)).update(unmerged=None)
            if calls := [job for job in locked if _will_run(job) and not job.replays]:
                self._merge(sorted(calls, key=lambda job: _rule_of(job).called_at))

    def absorb(self, standing: Job, count: int, last: _Call | None) -> bool:
        """Count dropped calls on the job that stands. If it is debounced, it takes over the last of them.

        False if this process lacks the encryption key for that. The calls then run as jobs of their own.
        """
        if last and last.rule.wait is not None:
            try:
                self._debounce(standing, last)
            except MissingKey:
                return False
        self.dropped[standing.policy] += count
        counts = self.db.rows(Duplicates)
        if not counts.filter(pk=standing.pk).update(absorbed=F("absorbed") + count):
            counts.create(job_id=standing.pk, absorbed=count)
        return True

    def start(self, job_id: UUID) -> bool:
        """Make the job the one that has started, or hold it until that one has ended."""
        if self._row.started != job_id:
            # While the twin's row is locked here it cannot end, so its end will find this job held.
            twins = self.jobs(*filter(None, [self._row.started]))
            locked = self.db.unlocked(twins).first()
            if (twin := locked or twins.first()) and _key_of(twin) == self.id and _is_under_way(twin):
                until = None if locked else times.now(_LOOK_AGAIN_AFTER)
                transitions.hold_unclaimed(self.jobs(job_id), self.id, Cause.UNIQUE, until)
                return False
            self._row.started = job_id
            self._row.waiting = None if self._row.waiting == job_id else self._row.waiting
            self._row.save(force_update=True)
        return True

    def _merge(self, calls: list[Job]) -> None:
        rule = _rule_of(calls[-1])
        if (standing := self.standing(rule)) is None:
            standing = calls.pop(0)
            self.note_waiting(standing.pk)
        if calls and self.absorb(
            standing, len(calls), None if rule.wait is None else self._as_call(calls[-1])
        ):
            dropped = self.jobs(*(job.pk for job in calls))
            dropped.update(uniqueness=None)
            transitions.cancel(dropped)
            notes = [Duplicates(job_id=job.pk, absorbed_by=standing.pk) for job in calls]
            self.db.rows(Duplicates).bulk_create(notes, ignore_conflicts=True)

    def _as_call(self, job: Job) -> _Call:
        labels = {name: getattr(job, name) for name in _FROM_THE_ARGUMENTS}
        due_at = job.due_at or times.now()
        return _Call(_rule_of(job), bytes(job.message or b""), labels, due_at, job.expires_at)

    def _debounce(self, standing: Job, call: _Call) -> None:
        row = self.jobs(standing.pk)
        stored = row.select_for_update().values_list("message", flat=True).first()
        changes: dict[str, object] = {}
        # Calls are merged in no fixed order, and the arguments of the latest must win.
        if stored and call.rule.called_at >= _rule_of(standing).called_at:
            message = _in_place_of(Message.unpack(stored), Message.unpack(call.message)).pack()
            changes = {"message": message, "uniqueness": call.rule.pack(), "expires_at": call.expires_at}
            changes |= call.labels
        due_at = min(call.due_at, standing.created_at + timedelta(seconds=call.rule.max_wait))
        if standing.state == State.WAITING and standing.due_at:
            due_at = max(due_at, standing.due_at)
        transitions.debounce(row, due_at, changes)
        self.note_waiting(standing.pk)

    def _job(self, job_id: UUID | None) -> Job | None:
        job = self.jobs(job_id).first() if job_id else None
        return job if job and _key_of(job) == self.id else None


def _rule_of(job: Job) -> Uniqueness:
    return Uniqueness.unpack(str(job.uniqueness))


def _key_of(job: Job) -> str | None:
    return _rule_of(job).key if job.uniqueness else None


def _has_begun(job: Job) -> bool:
    return job.state in EXECUTING or bool(job.started_at or job.crashes)


def _is_under_way(job: Job) -> bool:
    return job.state in (*PENDING, *EXECUTING) and _has_begun(job)


def _will_run(job: Job) -> bool:
    """Whether a call may be left to the job. One that is published comes back as a new call."""
    has_expired = job.expires_at and job.expires_at <= times.now() and not job.started_at
    is_cancelled = job.revoked or job.cancel_requested_at
    return job.state in (*PENDING, *EXECUTING) and not (is_cancelled or job.via_broker or has_expired)


def _in_place_of(standing: Message, later: Message) -> Message:
    """The later call's message, with the ids and the route of the job that stands."""
    ids = {name: standing.headers.get(name) for name in ("id", "root_id", "parent_id", "ignore_result")}
    return later.with_headers(**ids)._replace(
        properties=standing.properties, queue=standing.queue, route=standing.route
    )
