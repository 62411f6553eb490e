"""Every write of a job's state: one function for each transition of `celery_resilient.core.states`.

Each is safe to repeat, because the answer to a commit can be lost. A job's holder is the process that has
its token, as a claim gives it. A holder's write checks that token, and is fenced off (changes nothing, and
returns False) if the job was cancelled or has another holder. A function that takes a queryset expects the
caller's transaction to have locked its rows.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from datetime import datetime
from operator import attrgetter
from typing import Any

from django.db.models import Expression, F, Q, QuerySet, Value
from django.db.models.functions import Abs, Coalesce

from celery_resilient.core import clock, records, states
from celery_resilient.core.checkpoints import Checkpoint
from celery_resilient.core.decision import Cause
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import AttemptRecord, Claim, Death, Finished, Interruption, NewJob, Outcome
from celery_resilient.core.states import State
from django_celery_resilient import conf, times
from django_celery_resilient.ledger import erasing, lines, pending_checks, pruning, rows, updates
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import Row, Session, Statement
from django_celery_resilient.models import Attempt, DeadLetter, Fanout, Job, PendingRevocation, Step

_BYTES_A_CLAIM = 32_000_000
_KEEP_START = '"started_at" = COALESCE("started_at", "updated_at")'
_NOTHING_PENDING: dict[str, Any] = {"result": None, "interruption": None}
_KIND_OF_FINISH = attrgetter(
    "state", "keep", "has_steps", "replayed", "is_child", "for_breaker", "keeps_result", "keeps_message"
)
"""Jobs that agree in these are finished by one statement."""
_NOT_CANCELLED: dict[str, Any] = {"revoked": False, "cancel_requested_at": None}


def insert(jobs: Sequence[NewJob]) -> None:
    """Store new jobs. One whose id is stored already is left as it is."""
    with session() as db:
        now = db.time(clock.now())
        new_rows = [rows.new_job(db, new, now) for new in jobs]
        # A child gets its place in its line when it is released.
        lines.place(db, [row for row in new_rows if "fanout" not in row])
        db.insert_missing(Job, new_rows)


def claim(db: Session, lane: Lane, worker: str, most: int, among: Statement) -> list[Claim]:
    """Take the lane's first jobs that meet the condition `among`, passing over those that are locked."""
    first = Statement(
        f""""state" = '{lane.state}' AND "lane" = %s AND {among.sql} ORDER BY "due_at" LIMIT %s""",
        [lane.id, *among.params, most],
    )
    return _claim(db, lane, worker, first)


def claim_chosen(db: Session, lane: Lane, worker: str, job_ids: list[str]) -> list[Claim]:
    """Take those of the jobs that are still due in the lane. An ordered one gets its line's turn."""
    ids, due_by = db.among(job_ids), db.time(math.inf if lane.state is State.QUEUED else clock.now())
    still_due = f'{_is_in(lane.state)} AND "due_at" <= %s'
    chosen = Statement(f'"id" {ids.sql} AND {still_due}', [*ids.params, due_by])
    return _claim(db, lane, worker, chosen, lines.TAKE_TURN)


def unclaim(jobs: Sequence[records.Job]) -> set[str]:
    """Give back jobs that have not started. Each keeps its place in its lane.

    It passes over rows that another transaction has locked, and returns their tokens.
    """
    with session() as db, db.atomic():
        _unclaim(_lock(db.unlocked_rows(Job), jobs))
        held = _with_tokens(db, {job.id: job.token for job in jobs})
        return _tokens_of(db, held._replace(sql=f"""{held.sql} AND "state" <> '{State.RUNNING}'"""))


def start(job: records.Job) -> bool:
    """Record that the job starts, before its body does."""
    with session() as db:
        crashes = {"crashes": job.progress.crashes}
        started = _unless_cancelled(
            job,
            lambda where: db.fenced(
                updates.by_token(db, "start", State.RUNNING, where, crashes, _KEEP_START)
            ),
        )
        return started or cancel_if_revoked(db, job)


def start_unlocked(jobs: Sequence[records.Job]) -> bool:
    """Record that the jobs have started, passing over rows that a step has locked.

    It returns False if it passed over one, so that the call must be repeated.
    """
    with session() as db:
        held = _with_tokens(db, {job.id: job.token for job in jobs})
        unstarted = held._replace(sql=f"{held.sql} AND {_is_in(State.CLAIMED)}")
        with db.skipping_locked(unstarted) as where:
            update = updates.by_token(db, "start", State.RUNNING, where, {}, _KEEP_START)
            count = db.execute_often(*update).rowcount
        return count == len(jobs) or not _tokens_of(db, unstarted)


def record_attempt(job: records.Job, record: AttemptRecord, checkpoint: Checkpoint | None = None) -> bool:
    """Add an attempt to the history of a job that stays with its holder."""
    with session() as db:
        target = State.INLINE if job.inline else State.RUNNING
        return _write_attempt(db, "record_attempt", target, job, record, {}, *_step_rows(db, job, checkpoint))


def reschedule(
    job: records.Job,
    record: AttemptRecord,
    checkpoint: Checkpoint | None = None,
    message: bytes | None = None,
) -> bool:
    """Record an attempt, and give the job up until `record.until`. A new `message` brings new labels."""
    with session() as db:
        changes = {"due_at": db.time(record.until), "partition": job.labels.partition}
        if job.outcome:
            return _write_attempt(db, "reschedule", State.UNNOTIFIED, job, record, changes)
        changes["waiting_for"] = record.cause
        if message:
            changes |= rows.labels(job.labels)
            changes |= {"message": message, "expires_at": db.time(job.progress.expires_at)}
        return _write_attempt(
            db, "reschedule", State.WAITING, job, record, changes, *_step_rows(db, job, checkpoint)
        )


def hold(
    db: Session, job: records.Job, record: AttemptRecord, gate: str, until: float | None, *more: Row
) -> bool:
    """Record an attempt that met a gate, and leave the job behind that gate, until a time at most."""
    changes = {"gate": gate, "waiting_for": record.cause, "due_at": db.time(until)}
    changes["partition"] = job.labels.partition
    return _write_attempt(db, "hold", State.HELD, job, record, changes, *more)


def hold_unclaimed(jobs: QuerySet[Job], gate: str, cause: Cause, until: datetime | None = None) -> int:
    """Put due jobs behind a gate, until a time at most, without recording an attempt."""
    return updates.of_queryset("hold", State.HELD, jobs, gate=gate, waiting_for=cause, due_at=until)


def release(db: Session, children: QuerySet[Job]) -> int:
    """Queue children that their parent has held back. An ordered one joins the end of its line."""
    if ordered := dict(children.exclude(line=None).order_by("child_number").values_list("pk", "line")):
        positions = lines.next_positions(db, [str(line) for line in ordered.values()])
        placed = [Job(pk=pk, position=position) for pk, position in zip(ordered, positions, strict=True)]
        db.rows(Job).bulk_update(placed, ["position"], batch_size=200)
    return updates.of_queryset("release", State.QUEUED, children, due_at=times.now())


def make_due(jobs: QuerySet[Job], due_at: datetime | Expression | None = None) -> int:
    """Let pending jobs run at `due_at`, or now, whatever gate or time they were waiting for."""
    due_at = due_at or times.now()
    waiting_for = Coalesce("waiting_for", Value(Cause.ETA.value))
    return updates.of_queryset(
        "make_due", State.WAITING, jobs, due_at=due_at, waiting_for=waiting_for
    ) + updates.of_queryset("make_due", State.UNNOTIFIED, jobs, due_at=due_at)


def release_twins(using: str, unique_keys: Iterable[str | None]) -> None:
    """Make due the jobs that wait for the end of a job with one of these keys."""
    if keys := sorted({key for key in unique_keys if key}):
        jobs = Job.objects.using(using)
        # By id, because on MySQL an update could wait for the rows of callers' transactions.
        if held := list(jobs.filter(gate__in=keys).values_list("pk", flat=True)):
            make_due(jobs.filter(pk__in=held, gate__in=keys))


def debounce(jobs: QuerySet[Job], due_at: datetime, changes: dict[str, Any]) -> int:
    """Put off a job whose body has not begun. A worker that has just claimed it is fenced off."""
    return updates.of_queryset(
        "debounce", State.WAITING, jobs, due_at=due_at, waiting_for=Cause.ETA, started_at=None, **changes
    )


def record_outcome(
    job: records.Job, outcome: Outcome, record: AttemptRecord | None = None, death: Death | None = None
) -> bool:
    """Commit how the job ended, with its last attempt and its dead letter, before Celery is notified."""
    with session() as db:
        changes: dict[str, Any] = {"outcome": outcome.state, "result": outcome.value}
        if record:
            letters = [rows.letter(db, job, record, death)] if death else []
            return _write_attempt(db, "record_outcome", State.FINISHING, job, record, changes, *letters)
        changes |= rows.progress(db, job)
        return db.fenced(updates.by_token(db, "record_outcome", State.FINISHING, _with_token(job), changes))


def finish(finished: Sequence[Finished], *, skip_locked: bool = False) -> set[str]:
    """Give jobs their final states. Unless they died, also erase their payloads and resolve their letters.

    With `skip_locked` it passes over rows that another transaction has locked, and returns their tokens.
    """
    alike = defaultdict(list)
    for job in finished:
        alike[_KIND_OF_FINISH(job)].append(job)
    passed_over: set[str] = set()
    with session() as db:
        for jobs in alike.values():
            has_keys = any(job.unique_key for job in jobs)
            held = _with_tokens(db, {job.job_id: job.token for job in jobs})
            choosing = db.skipping_locked(held) if skip_locked else nullcontext(held)
            with db.atomic() if has_keys else nullcontext(), choosing as where:
                count = _finish_alike(db, jobs, where)
                if skip_locked and count < len(jobs):
                    passed_over |= _tokens_of(db, held)
                release_twins(db.alias, (job.unique_key for job in jobs if job.token not in passed_over))
    return passed_over


def rescue(job_id: str, token: str, interruption: Interruption) -> bool:
    """Take a job from a holder that has stopped, and make it due. False also if its row is locked.

    A job with no recorded start is charged only its first crash: later starts are recorded beforehand.
    """
    with session() as db, db.atomic():
        held = db.unlocked_rows(Job).filter(pk=job_id, token=token)
        if (found := held.values_list("state", "crashes", "waiting_for").first()) is None:
            return False
        job, (state, crashes, waited_for) = db.rows(Job).filter(pk=job_id), found
        unconfirmed = interruption.unconfirmed and state == State.CLAIMED
        if unconfirmed and not waited_for:
            # A step shows that a new job has started. Given back as new, it would not load its steps.
            unconfirmed = not db.rows(Step).filter(job_id=job_id).exists()
        if unconfirmed and (crashes or interruption.cause is not Cause.CRASH):
            _unclaim(job)
            return True
        if not unconfirmed:
            job.filter(started_at=None).update(started_at=F("updated_at"))
        changes = {
            "due_at": times.now(),
            "crashes": crashes + (interruption.cause is Cause.CRASH),
            "interruption": json.dumps(interruption._replace(unconfirmed=unconfirmed)),
        }
        return bool(
            cancel(job.filter(revoked=True))
            or updates.of_queryset("rescue", State.WAITING, job, waiting_for=interruption.cause, **changes)
            or updates.of_queryset("rescue", State.UNNOTIFIED, job, **changes)
        )


def cancel(jobs: QuerySet[Job], *, announced: bool = False, reopen_letters: bool = True) -> int:
    """Cancel jobs that no body is running. A cancelled replay goes back to being an open letter.

    A worker announces the revocation to Celery later, unless that is `announced` already.
    """
    using, cancellable = jobs.db, jobs.filter(state__in=states.sources("cancel", State.CANCELLED))
    release_twins(using, rows.unique_keys(cancellable))
    found = list(cancellable.values_list("pk", "app", "replays"))
    if not found:
        return 0
    pending_checks.ask_for_families(cancellable)
    apps = {pk: app for pk, app, replays in found if not (replays and reopen_letters)}
    if resolved := [pk for pk, _, replays in found if replays and not reopen_letters]:
        letters = DeadLetter.objects.using(using).filter(job_id__in=resolved)
        letters.update(
            status=DeadLetter.Status.RESOLVED, closed_at=times.now(), original=None, error_payload=None
        )
    if apps:
        fresh = Job.objects.using(using).filter(pk__in=apps)
        changes = {"due_at": times.now(conf.KEEP_CLOSED)} | ({"message": None} if announced else {})
        updates.of_queryset("cancel", State.CANCELLED, fresh, **changes)
        erasing.erase_values(using, list(apps))
    if apps and not announced:
        pending = [PendingRevocation(job_id=pk, app=app, due_at=times.now()) for pk, app in apps.items()]
        PendingRevocation.objects.using(using).bulk_create(pending)
    if replayed := [pk for pk, *_ in found if pk not in apps]:
        fanouts = Fanout.objects.using(using).filter(job_id__in=replayed, status=Fanout.Status.OPEN)
        fanouts.update(status=Fanout.Status.CANCELLING)
        updates.of_queryset(
            "cancel", State.DEAD, Job.objects.using(using).filter(pk__in=replayed), **_NOT_CANCELLED
        )
        DeadLetter.objects.using(using).filter(job_id__in=replayed).update(status=DeadLetter.Status.OPEN)
    return len(found)


def cancel_if_revoked(db: Session, job: records.Job) -> bool:
    """After a write that was fenced off, cancel the job if a revocation was the cause.

    It always returns False, for the caller to return as that write's result.
    """
    with db.atomic():
        cancel(_lock(db.rows(Job).select_for_update().filter(revoked=True), [job]))
    return False


def replay(jobs: QuerySet[Job], due_at: datetime | Expression) -> int:
    """Give dead jobs fresh attempts. A worker that is still notifying Celery of the death is fenced off."""
    pending_checks.ask_for_families(jobs)
    return updates.of_queryset(
        "replay",
        State.WAITING,
        jobs,
        due_at=due_at,
        waiting_for=Cause.REPLAY,
        replays=F("replays") + 1,
        position=Abs("position"),  # It keeps its place in its line, but another job may have taken the turn.
        **_NOT_CANCELLED,
        **dict.fromkeys(("failures", "retries", "crashes"), 0),
        **dict.fromkeys(("started_at", "expires_at")),
        **_NOTHING_PENDING,
    )


def discard(jobs: QuerySet[Job]) -> int:
    """Close dead jobs, and erase their payloads."""
    prune_at = times.now(conf.KEEP_CLOSED)
    erasing.erase_values(
        jobs.db,
        list(jobs.filter(state__in=states.sources("discard", State.DISCARDED)).values_list("pk", flat=True)),
    )
    pending_checks.ask_for_families(jobs)
    release_twins(jobs.db, rows.unique_keys(jobs))
    return updates.of_queryset(
        "discard", State.DISCARDED, jobs, due_at=prune_at, **_NOTHING_PENDING | erasing.NO_PAYLOAD
    )


def _claim(db: Session, lane: Lane, worker: str, first: Statement, *more: str) -> list[Claim]:
    """Give the jobs that `first` selects to the worker, each with a new token."""
    target = State.FINISHING if lane.state is State.UNNOTIFIED else State.CLAIMED
    token_prefix = os.urandom(8).hex()
    change = Statement(
        updates.assignments(target, ("worker",), ", ".join([f'"token" = {db.prefixed_id}', *more])),
        [token_prefix, db.time(clock.now()), worker],
    )
    claimed = db.update_first_unlocked(first, change, rows.CLAIM_COLUMNS, _BYTES_A_CLAIM)
    return sorted((rows.claim(db, row, token_prefix) for row in claimed), key=lambda each: each.due_at)


def _is_in(state: State) -> str:
    """The condition on a job's state, written so that no planner prefers its index to the primary key."""
    return f"""COALESCE("state", '') = '{state}'"""


def _with_token(job: records.Job) -> Statement:
    """The condition that the job's row still has its holder's token."""
    return Statement('"id" = %s AND "token" = %s', (job.id, job.token))


def _with_tokens(db: Session, tokens_by_id: dict[str, str]) -> Statement:
    ids, tokens = db.among(sorted(tokens_by_id)), db.among(list(tokens_by_id.values()))
    return Statement(f'"id" {ids.sql} AND "token" {tokens.sql}', [*ids.params, *tokens.params])


def _tokens_of(db: Session, where: Statement) -> set[str]:
    found = db.execute_often(f'SELECT "token" FROM "resilient_job" WHERE {where.sql}', where.params)
    return {token for (token,) in found.fetchall()}


def _unless_cancelled(
    job: records.Job,
    write: Callable[[Statement], bool],
    write_if_asked: Callable[[Statement], bool] | None = None,
) -> bool:
    """Make a holder's write unless the job was revoked. On the way, learn if it has been asked to stop."""
    unrevoked = Statement('"id" = %s AND "token" = %s AND NOT "revoked"', (job.id, job.token))
    if job.cancel_requested:
        return write(unrevoked)
    if write(unrevoked._replace(sql=f'{unrevoked.sql} AND "cancel_requested_at" IS NULL')):
        return True
    job.cancel_requested = (write_if_asked or write)(unrevoked)
    return job.cancel_requested


def _lock(locking: QuerySet[Job], jobs: Sequence[records.Job]) -> QuerySet[Job]:
    """Lock those of the jobs that their holder still has."""
    held = locking.filter(pk__in=[job.id for job in jobs], token__in=[job.token for job in jobs])
    return Job.objects.using(locking.db).filter(pk__in=list(held.order_by("pk").values_list("pk", flat=True)))


def _step_rows(db: Session, job: records.Job, checkpoint: Checkpoint | None) -> list[Row]:
    return [rows.step(db, job, checkpoint)] if checkpoint else []


def _unclaim(jobs: QuerySet[Job]) -> None:
    """Put locked jobs back in the states that they were claimed from, or cancel them if revoked."""
    cancel(jobs.filter(revoked=True))
    updates.of_queryset("unclaim", State.QUEUED, jobs.filter(waiting_for=None))
    updates.of_queryset("unclaim", State.WAITING, jobs.filter(~Q(waiting_for=None)))
    updates.of_queryset("unclaim", State.UNNOTIFIED, jobs, due_at=times.now())


def _write_attempt(
    db: Session,
    transition: str,
    target: State,
    job: records.Job,
    record: AttemptRecord,
    changes: dict[str, Any],
    *more: Row,
) -> bool:
    """Make the transition, and add `record` to the job's history in the same commit.

    A job that was revoked as it ran may still end, but is cancelled if it would get another attempt.
    One that was asked to stop as it ran does not wait.
    """
    sequence = job.recorded_attempts + 1
    ends = target in (State.FINISHING, State.UNNOTIFIED)
    changes = rows.progress(db, job) | {"recorded_attempts": sequence} | changes

    def write(where: Statement, changes: dict[str, Any] = changes) -> bool:
        update = updates.by_token(db, transition, target, where, changes)
        return db.fenced(update, rows.attempt(db, job, record), *more)

    def write_without_wait(where: Statement) -> bool:
        return write(where, changes | {"due_at": db.time(clock.now())} if "due_at" in changes else changes)

    if not (write(_with_token(job)) if ends else _unless_cancelled(job, write, write_without_wait)):
        # An earlier call, whose answer was lost, may have given up the token.
        written = db.rows(Attempt).filter(job_id=job.id, sequence=sequence)
        if not written.filter(started_at=times.moment(record.started_at)).exists():
            return cancel_if_revoked(db, job)
    pruning.trim_history(db, job.id, sequence)
    job.recorded_attempts = sequence
    return True


def _finish_alike(db: Session, alike: Sequence[Finished], held: Statement) -> int:
    """Finish and count jobs that agree in `_KIND_OF_FINISH`, with all that follows, in one commit."""
    kind, now, ids = alike[0], clock.now(), db.among([job.job_id for job in alike])
    changes = _NOTHING_PENDING | {"for_breaker": kind.for_breaker}
    followers: list[Statement] = []
    if kind.state is not State.DEAD:
        changes |= {} if kind.keeps_message else erasing.NO_PAYLOAD
        changes |= {"due_at": db.time(now + (conf.KEEP_CLOSED if kind.replayed else kind.keep))}
        if kind.has_steps:
            followers += [erasing.STEP_VALUES, erasing.SIGNAL_VALUES, pending_checks.OF_THOSE_WITH_CHILDREN]
        if any(job.has_attempts for job in alike):
            followers.append(erasing.ERROR_PAYLOADS)
        if kind.replayed:
            followers.append(erasing.resolved_letters(db, now))
    if kind.is_child:
        followers.append(pending_checks.OF_PARENTS)
    results = None
    if kind.keeps_result:
        del changes["result"]
        results = db.set_by_id("result", {job.job_id: job.result for job in alike if job.result is not None})
    return db.update_each(
        updates.by_token(db, "finish", kind.state, held, changes, _KEEP_START, results),
        Statement(
            f'SELECT "id" FROM "resilient_job" WHERE "id" {ids.sql} AND "state" = %s',
            [*ids.params, kind.state],
        ),
        *followers,
    )
