"""Replaying, editing and discarding dead letters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Case, Count, F, Q, QuerySet, When
from django.db.models.functions import Length
from django.utils.translation import gettext as _

from celery_resilient.core import clock, encryption
from celery_resilient.core.decision import Reason
from celery_resilient.core.identity import new_id
from celery_resilient.core.message import Message
from celery_resilient.core.rates import Rate, Window
from celery_resilient.signals import Event, announce, job_replayed
from django_celery_resilient import times
from django_celery_resilient.ledger import transitions
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Action, Attempt, DeadLetter, Job
from django_celery_resilient.operations import audit, bulk, families, payloads, rewinding

OPEN = Q(status=DeadLetter.Status.OPEN)
REPLAYABLE = OPEN & Q(replayable=True) & ~Q(reason=Reason.CHORD_BROKEN)
"""A broken chord's body lacks its first argument until somebody supplies it."""

SLOWEST, FASTEST = 0.001, 1_000_000
_A_DAY = 86400
_READ_TOGETHER = 16_000
_NO_MESSAGES: dict[str, Any] = {"error_message": "", "traceback": "", "error_payload": None}
_ANNOUNCED = ("reason", "policy", "partition", "task_id", "task_name", "error_type")


class Cautions(NamedTuple):
    """What to know before a replay, in numbers of open letters."""

    total: int
    """Those that a replay would run. The next five are among them."""
    errbacks_ran: int
    timed_out: int
    over_a_day_old: int
    completed: int
    compensated: int
    not_replayable: int


def replay(
    letters: QuerySet[DeadLetter],
    *,
    per_second: float | None = None,
    actor: str = "",
    start_over: bool = False,
    from_step: str | None = None,
    progress: bulk.Progress | None = None,
    window: Window | None = None,
) -> int:
    """Give the open letters' jobs fresh attempts, and count them.

    Finished steps are kept, unless `start_over` drops them all or `from_step` drops that step and those
    after it. A job that never reached `from_step` is left alone. A batch gives its own `window` in place
    of `per_second`.
    """
    if start_over and from_step is not None:
        raise ValueError("give start_over or from_step, not both")
    if rate := checked_rate(per_second):
        window = Window(Rate.pace(rate, step=0), [], clock.now())
    change = _Replay(actor, window, start_over, from_step)
    return bulk.apply(bulk.narrowed(letters, REPLAYABLE), change, progress)


def replay_unregistered(letters: QuerySet[DeadLetter]) -> int:
    """Replay letters of an unknown task, on behalf of a worker that knows it.

    That may recur during a deploy, so only a job's first replay is audited.
    """
    change = _Replay("a worker that knows the task", audit_first_only=True)
    return bulk.apply(bulk.narrowed(letters, REPLAYABLE), change)


def edit_arguments(
    letter: DeadLetter, args: object, kwargs: object, *, actor: str = "", version: str | None = None
) -> int:
    """Start the job over with other arguments and a new idempotency key. Raises `ValidationError`.

    `version` is the job's idempotency key when its arguments were read. Each edit changes that key, so
    an edit that somebody else has made since then is not overwritten.
    """
    using = write_alias()
    with bulk.writing(using):
        if not (locked := _lock(using, [letter.pk], OPEN)):
            raise ValidationError(_("This letter is no longer open."))
        if not locked[0].replayable:
            raise ValidationError(_("This task must never be run again by hand."))
        jobs = Job.objects.using(using).filter(pk=letter.job_id)
        job, row = jobs.get(), DeadLetter.objects.using(using).filter(pk=letter.pk)
        if version and version != job.idempotency_key:
            raise ValidationError(
                _("Somebody has edited these arguments since you read them. Open them again.")
            )
        message, labels = payloads.rewritten(job, args, kwargs)
        row.filter(original=None).update(original=job.message)
        row.update(**labels)
        jobs.update(
            message=message.pack(),
            idempotency_key=new_id(),
            uniqueness=payloads.uniqueness_of(job, message),
            **labels,
        )
        audit.record_jobs(using, Action.Verb.EDIT, [job.pk], actor)
        return _Replay(actor, start_over=True).replay_locked(using, _lock(using, [letter.pk], OPEN))


def discard(
    letters: QuerySet[DeadLetter], *, note: str = "", actor: str = "", progress: bulk.Progress | None = None
) -> int:
    """Close the open letters, erase their payloads and their errors' messages, and count them."""
    return bulk.apply(bulk.narrowed(letters, OPEN), partial(_discard, note=note, actor=actor), progress)


def cautions(letters: QuerySet[DeadLetter]) -> Cautions:
    conditions = {
        "total": REPLAYABLE,
        "errbacks_ran": REPLAYABLE & Q(errbacks_ran=True),
        "timed_out": REPLAYABLE & Q(timed_out=True),
        "over_a_day_old": REPLAYABLE & Q(created_at__lt=times.now(-_A_DAY)),
        "completed": REPLAYABLE & Q(completed=True),
        "not_replayable": OPEN & ~REPLAYABLE,
    }
    counts = letters.filter(OPEN).aggregate(
        **{f"n_{name}": Count("pk", filter=condition) for name, condition in conditions.items()}
    )
    compensated = letters.filter(REPLAYABLE, rewinding.is_compensated()).count()
    return Cautions(**{name: counts[f"n_{name}"] for name in conditions}, compensated=compensated)


def checked_rate(per_second: float | None) -> float | None:
    if per_second is None or (isinstance(per_second, int | float) and SLOWEST <= per_second <= FASTEST):
        return per_second
    raise ValueError(f"per_second must be a number from {SLOWEST} to {FASTEST:,}, not {per_second!r}")


@dataclass
class _Replay:
    """Replays page after page of letters, keeping one pace across the pages."""

    actor: str
    window: Window | None = None
    start_over: bool = False
    from_step: str | None = None
    audit_first_only: bool = False
    began_at: datetime = field(default_factory=times.now)
    left_to_caller: set[UUID] = field(default_factory=set)
    """Children that the caller replays itself, with its own options."""

    def __call__(self, using: str, letter_ids: Sequence[int]) -> int:
        # A letter that has died again since this began has just had its run, from somebody else's replay.
        letters = [
            letter
            for letter in _lock(using, letter_ids, REPLAYABLE)
            if not (letter.replays and letter.died_at > self.began_at)
        ]
        _require_readable(using, [letter.job_id for letter in letters])
        if self.from_step is not None:
            reached = rewinding.positions_of(using, [letter.job_id for letter in letters], self.from_step)
            letters = [letter for letter in letters if letter.job_id in reached]
        return self.replay_locked(using, letters) if letters else 0

    def replay_locked(self, using: str, letters: Sequence[Any]) -> int:
        """Replay locked letters with their families, and count those of them that are no longer open."""
        parent_of = families.decided_parents(using, [letter.job_id for letter in letters])
        count = self._replay_with_children(
            using, [each for each in letters if each.job_id not in parent_of], parent_of
        )
        if not parent_of:
            return count
        parents = DeadLetter.objects.using(using).filter(job_id__in=set(parent_of.values()))
        _Replay(self.actor, left_to_caller=self.left_to_caller | set(parent_of))(
            using, list(parents.values_list("pk", flat=True))
        )
        dependents = DeadLetter.objects.using(using).filter(job_id__in=parent_of)
        blocked = families.decided_parents(using, parent_of)
        free = list(dependents.exclude(job_id__in=blocked).values_list("pk", flat=True))
        self._replay_with_children(using, _lock(using, free, OPEN), ())
        return count + dependents.exclude(OPEN).count()

    def _replay_with_children(
        self, using: str, letters: Sequence[Any], left_to_caller: Collection[UUID]
    ) -> int:
        """Replay locked letters, deal with their jobs' children, and count the letters.

        A parent that resumes replays its dead children. One that starts over discards them.
        """
        parents = families.with_children(using, [letter.job_id for letter in letters])
        if not parents:
            return self._replay(using, letters) if letters else 0
        afresh = DeadLetter.objects.using(using).filter(job_id__in=parents)
        if not self.start_over and self.from_step is None:
            afresh = afresh.filter(rewinding.is_compensated())
        starting_over = set(afresh.values_list("job_id", flat=True))
        refused = {
            pk
            for pk in parents
            if families.would_repeat_unreplayable(using, pk, starts_over=pk in starting_over)
        }
        count = self._replay(using, [letter for letter in letters if letter.job_id not in refused])
        for page in bulk.pages(families.start_over(using, starting_over - refused)):
            _discard(using, page, note="its parent started over", actor=self.actor)
        left_to_caller = {*self.left_to_caller, *left_to_caller}
        dead = families.resume(using, parents - starting_over - refused).exclude(job_id__in=left_to_caller)
        for page in bulk.pages(dead):
            _Replay(self.actor, left_to_caller=left_to_caller)(using, page)
        return count

    def _replay(self, using: str, letters: Sequence[Any]) -> int:
        """Rewind the steps of the letters' jobs, record who asked, and make the jobs due."""
        ended_by = {letter.job_id: letter.step for letter in letters}
        rewinding.rewind(using, ended_by, start_over=self.start_over, from_step=self.from_step)
        DeadLetter.objects.using(using).filter(job_id__in=ended_by).update(status=DeadLetter.Status.REPLAYING)
        audited = [letter.job_id for letter in letters if not (self.audit_first_only and letter.replays)]
        how = {name: value for name in ("start_over", "from_step") if (value := getattr(self, name))}
        audit.record_jobs(using, Action.Verb.REPLAY, audited, self.actor, **how)
        transaction.on_commit(partial(self._announce, letters), using, robust=True)
        return transitions.replay(Job.objects.using(using).filter(pk__in=ended_by), self._due(list(ended_by)))

    def _due(self, job_ids: Sequence[UUID]) -> Case | datetime:
        """When each job is to run: now, or at the next time for which the window has room."""
        if self.window is None:
            return times.now()
        return Case(*(When(pk=pk, then=times.moment(self.window.reserve(clock.now()))) for pk in job_ids))

    def _announce(self, letters: Sequence[Any]) -> None:
        why = f"by {self.actor}" if self.actor else "from code"
        for letter in letters:
            known = {name: getattr(letter, name) for name in _ANNOUNCED}
            announce(job_replayed, Event(why=why, job_id=letter.job_id.hex, key=letter.key or "", **known))


def _lock(using: str, letter_ids: Sequence[int], condition: Q) -> list[Any]:
    """Lock the letters' jobs, as every writer of a letter does first, and read the letters that qualify."""
    letters = DeadLetter.objects.using(using).filter(pk__in=letter_ids).order_by("pk")
    jobs = Job.objects.using(using).filter(pk__in=list(letters.values_list("job_id", flat=True)))
    list(jobs.select_for_update().order_by("pk").values_list("pk"))
    own = ("job_id", "step", "key", "died_at", "replayable", *_ANNOUNCED)
    qualified = letters.filter(condition).annotate(replays=F("job__replays"))
    return list(qualified.values_list(*own, "replays", named=True))


def _require_readable(using: str, job_ids: Sequence[UUID]) -> None:
    """Raise for a stored message that is gone or damaged, whose letter must stay open."""
    jobs = Job.objects.using(using).filter(pk__in=job_ids).alias(size=Length("message"))
    large = list(jobs.filter(size__gt=_READ_TOGETHER).values_list("pk", flat=True))
    for some in (jobs.exclude(pk__in=large), *(jobs.filter(pk=pk) for pk in large)):
        for stored in some.values_list("message", flat=True).iterator():
            if not encryption.missing_key_of(stored):  # The workers may have a key that this process lacks.
                Message.unpack(stored or b"")


def _discard(using: str, letter_ids: Sequence[int], *, note: str, actor: str) -> int:
    job_ids = [letter.job_id for letter in _lock(using, letter_ids, OPEN)]
    audit.record_jobs(using, Action.Verb.DISCARD, job_ids, actor, note)
    Attempt.objects.using(using).filter(job_id__in=job_ids).update(**_NO_MESSAGES)
    transitions.discard(Job.objects.using(using).filter(pk__in=job_ids))
    letters = DeadLetter.objects.using(using).filter(job_id__in=job_ids)
    return letters.update(
        status=DeadLetter.Status.DISCARDED, closed_at=times.now(), original=None, arguments="", **_NO_MESSAGES
    )
