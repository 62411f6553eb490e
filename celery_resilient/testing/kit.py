"""The object behind the `resilient` fixture."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self
from unittest import mock

from django.apps import apps

from celery_resilient.core import clock
from celery_resilient.core.checkpoints import StepStatus
from celery_resilient.core.durations import Duration, seconds
from celery_resilient.core.states import State
from celery_resilient.execution import inline
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.execution.context import Body
from celery_resilient.ledger import ledger
from celery_resilient.signals import Event, job_dead
from celery_resilient.steps import engine
from celery_resilient.testing import database
from celery_resilient.testing.broker import Broker
from celery_resilient.testing.faults import RERUN, Faults
from celery_resilient.testing.fleet import Fleet


@dataclass(frozen=True, kw_only=True)
class JobHistory:
    """A job as the ledger had it when it was asked for."""

    state: str
    """Such as "waiting", "held", "succeeded" or "dead"."""
    history: list[Any]
    """An `Attempt` for each run that did not succeed, with `cause`, `why`, `step` and `error_type`."""
    steps: list[str]
    """The keys of the steps that are done, in order."""
    row: Any
    """The `Job`."""

    @classmethod
    def of(cls, job: Any) -> Self:
        return cls(
            state=job.state,
            history=[entry for entry in job.attempts.all() if entry.why != RERUN],
            steps=list(job.steps.filter(status=StepStatus.DONE).values_list("key", flat=True)),
            row=job,
        )

    def children(self, key: str) -> list[Self]:
        """The children that the step `key` has now, in the order of its signatures."""
        fanout = self.row.fanouts.filter(step=key).order_by("created_at", "pk").last()
        return [self.of(child) for child in (fanout.children.order_by("child_number") if fanout else ())]

    @property
    def attempts(self) -> int:
        """The attempts that failed, its steps' too, and the one that succeeded."""
        failed = sum(entry.cause in ("error", "timeout", "retry") for entry in self.history)
        return failed + (self.state == State.SUCCEEDED)

    @property
    def waits(self) -> list[float]:
        """The seconds of each wait that was decided."""
        return [round((each.until - each.ended_at).total_seconds(), 3) for each in self.history if each.until]


class Kit:
    """Nothing runs until `drain` or `advance`, and the clock moves only in them."""

    def __init__(self) -> None:
        self._broker, self._faults = Broker(), Faults()
        self._fleet = Fleet(self._broker, _has_held_jobs)
        self._started_at = self._fleet.now
        self._unexpected: dict[str, str] = {}
        self._allows_letters = False

    @classmethod
    @contextmanager
    def installed(cls) -> Iterator[Self]:
        kit, controls = cls(), ledger().controls
        controls.reset()
        unpatched = ClaimedContext.call_body

        def call_body(context: ClaimedContext, body: Body) -> Any:
            value = unpatched(context, body)
            kit._faults.after_body(context)
            return value

        def skip_to(context: ClaimedContext, moment: float, checks: int) -> bool:
            is_cancelled = context.is_cancel_requested(finish_interrupted=False)
            return not is_cancelled and kit._fleet.skip_to(moment, checks)

        job_dead.connect(kit._note_death, weak=False, dispatch_uid=id(kit))
        try:
            with (
                kit._broker.installed(),
                clock.replaced(lambda: kit._fleet.now),
                engine.observed(kit._faults.after_step),
                ledger().storage.joined(),
                mock.patch.object(inline, "sleep", kit._fleet.skip),
                mock.patch.object(ClaimedContext, "skip_to", skip_to),
                mock.patch.object(ClaimedContext, "call_body", call_body),
            ):
                yield kit
        finally:
            job_dead.disconnect(dispatch_uid=id(kit))
            controls.reset()

    @property
    def now(self) -> datetime:
        """The time on the virtual clock."""
        return datetime.fromtimestamp(self._fleet.now, UTC)

    @property
    def elapsed(self) -> timedelta:
        return timedelta(seconds=self._fleet.now - self._started_at)

    def drain(self) -> None:
        """Run jobs, skipping their waits, until each has ended or waits for something other than time."""
        self._work(math.inf)

    def advance(self, duration: Duration = 0) -> None:
        """Move the clock on by `duration`, and run each job that falls due on the way."""
        until = round(self._fleet.now + seconds(duration, "duration"), 6)
        self._work(until)
        self._fleet.now = until

    def crash_after(self, key: str) -> None:
        """Kill the next job that finishes the step `key`, once. The test fails if none does."""
        self._faults.crashes.append(key)

    def crash_in(self, task: Any, run: int = 1) -> None:
        """Kill a job of the task, such as a child, when its body has returned and nothing is recorded yet.

        It is the job that gets there as number `run` from now on. The test fails if none does.
        """
        self._faults.crash_in(task.name, run)

    def signal(self, name: str, value: Any = None, *, to: Any = None, id: object = None) -> int:  # noqa: A002
        """Send a signal to the one job that `job(to)` finds. It runs at the next `drain` or `advance`."""
        return int(_rows("Job").filter(pk=self._one(to).pk).signal(name, value, id=id))

    def cancel(self, subject: Any = None, *, force: bool = False) -> int:
        """Cancel the one job that `job(subject)` finds. It compensates at the next `drain` or `advance`."""
        return int(_rows("Job").filter(pk=self._one(subject).pk).cancel(force=force))

    def rerun_after_every_step(self) -> None:
        """Start each job's body again after each step, so that code outside its steps runs many times."""
        self._faults.reruns = True

    @contextmanager
    def keep_running(self, subject: Any = None) -> Iterator[None]:
        """In the block, the jobs of a result, of a task or of the test stay running once they have started.

        Each has its slot, its turn and its unique key. Their bodies run in the first `drain` or `advance`
        after the block.
        """
        outer, wanted = self._fleet.keeps_running, _selecting(subject).items()
        self._fleet.keeps_running = lambda claim: (
            outer(claim) or all(getattr(claim.job.labels, name) == value for name, value in wanted)
        )
        try:
            yield
        finally:
            self._fleet.keeps_running = outer

    def running(self, subject: Any = None) -> list[Any]:
        """The `Job` rows that `keep_running` has kept running."""
        return list(_rows("Job").filter(state=State.RUNNING, **_selecting(subject)))

    def job(self, subject: Any = None) -> JobHistory:
        """The one job of a result or of a task or, with no argument, the test's only job that is no child."""
        return JobHistory.of(self._one(subject))

    def letter(self, subject: Any = None) -> Any:
        """The one open `DeadLetter` of a result, of a task or of the test. It is expected from now on."""
        return _only("dead letter", self.letters(subject))

    def letters(self, subject: Any = None) -> list[Any]:
        """All the open dead letters of a result, of a task or of the test. They are expected from now on."""
        selected = _rows("DeadLetter").filter(status="open", **_selecting(subject))
        found = list(selected.order_by("died_at", "pk"))
        for letter in found:
            self._unexpected.pop(letter.job_id.hex, None)
        return found

    def allow_letters(self) -> None:
        """Let the test pass whatever dies in it."""
        self._allows_letters = True

    def surprises(self) -> str:
        """What fails the test although its assertions held."""
        letters = () if self._allows_letters else self._unexpected.values()
        missed = (f"No job finished a step {key!r} to crash after." for key in self._faults.crashes)
        spared = (f"No job of {name} returned for its crash." for name, _ in self._faults.crashes_in)
        return "\n\n".join((*letters, *self._faults.unsafe, *missed, *spared))

    def _one(self, subject: Any) -> Any:
        jobs = _rows("Job").filter(**_selecting(subject))
        return _only("job", jobs.filter(parent=None) if subject is None else jobs)

    def _work(self, until: float) -> None:
        if ledger().storage.open_transactions():
            raise AssertionError("No worker can see into an open transaction: leave it before running jobs.")
        with database.as_in_autocommit(), ledger().storage.joined():
            self._fleet.work(until)

    def _note_death(self, event: Event, **_kwargs: Any) -> None:
        letter = _rows("DeadLetter").filter(job_id=event.job_id)
        traceback = letter.values_list("traceback", flat=True).first()
        self._unexpected[event.job_id] = (
            f"Unexpected dead letter: {event.task_name} ({event.reason}): {event.why}\n"
            f"If the test means this to happen, call `resilient.letter()`.\n{traceback or ''}"
        )


def _rows(model: str) -> Any:
    return apps.get_model("django_celery_resilient", model).objects.using(ledger().storage.alias())


def _has_held_jobs() -> bool:
    with (
        ledger().storage.transaction()
    ):  # As a call of the ledger, which a project's query guards do not see.
        return bool(_rows("Job").filter(state=State.HELD).exists())


def _selecting(subject: Any) -> dict[str, str]:
    if subject is None:
        return {}
    if isinstance(subject, str):
        return {"task_id": subject}
    return {"task_name": subject.name} if hasattr(subject, "apply_async") else {"task_id": subject.id}


def _only(what: str, found: Any) -> Any:
    if len(found) != 1:
        names = "".join(f"\n  {each}" for each in found[:10]) or " Has `resilient.drain()` run it?"
        raise AssertionError(f"Expected one {what}, and the ledger has {len(found)}.{names}")
    return found[0]
