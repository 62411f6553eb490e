"""What happens at a step: it is answered from its checkpoint, or tried, saved and perhaps waited for."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NoReturn

from celery.exceptions import TaskPredicate
from kombu.utils import json

from celery_resilient import timeouts
from celery_resilient.classify import Verdict
from celery_resilient.decision import Cause, Decision, Die, Progress, Reason, Setback, Wait, cutoff_before
from celery_resilient.errors import StepError, StepFailed, TimedOut, TransientError
from celery_resilient.ledger.records import Checkpoint, StepStatus
from celery_resilient.policy import Policy, resolve
from celery_resilient.run import Halt, Run, Suspend, current, current_step
from celery_resilient.steps import sites
from celery_resilient.text import label

MOST_STEPS = 100_000
LARGEST_VALUE = 4 * 2**20

Observer = Callable[[Run, str], None]
_observers: list[Observer] = []


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Call `observer` with the key of each step whose outcome has just been committed."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextmanager
def reaching(kind: str, key: str | None, caller: sites.Caller, *, atomic: bool = False) -> Iterator["Step"]:
    """Enter a step. The job's own time limit stands still meanwhile, since each step has its own."""
    site = caller.site() if key is None else None
    name = label(key) if key is not None else site.key if site else ""
    run = _run_for(name)
    if not name:
        raise TransientError("a step has no key, and its source is missing or has changed: give it a key")
    limit = timeouts.current.get()
    with limit.paused() if limit else nullcontext():
        step = Step(run, _checkpoint(run, kind, name, str(site or ""), caller))
        if not atomic:
            step.require_no_transaction()
        inside, unlimited = current_step.set(name), timeouts.current.set(None)
        try:
            yield step
        finally:
            timeouts.current.reset(unlimited)
            current_step.reset(inside)


class Step:
    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self.run, self.checkpoint, self.key = run, checkpoint, checkpoint.key

    def call(self, function: Callable[[], Any], policy: Policy | str | None, *, atomic: bool) -> Any:
        if self.checkpoint.status is StepStatus.OPEN:
            own = resolve(policy) if policy else self.run.task.code_policy
            self.run.pass_gate(self.run.effective(own))
            try:
                with self.run.atomically(self.key) if atomic else nullcontext():
                    done = self._save(self._try(function, own), own)
            except _Failed as failed:
                self._retry_or_fail(failed.error, own)
            except Exception as error:
                if not atomic or isinstance(error, StepError | TaskPredicate):
                    raise
                self._retry_or_fail(error, own)  # The commit failed.
            self.run.succeeded_under(self.run.effective(own))
            self._remember(done)
        return self._outcome()

    def sleep(self, length: float) -> None:
        if self.checkpoint.status is StepStatus.OPEN:
            until = self.checkpoint.until or self.run.now() + length
            # A job that a person has made due before its time goes on.
            if self.checkpoint.until is None and length and self.run.waits:
                when = datetime.fromtimestamp(until, UTC).isoformat(timespec="seconds")
                self._wait(
                    Setback(Cause.SLEEP, f"sleeps until {when}"),
                    Wait(until, f"sleeps until {when}", Progress()),
                )
            self._remember(self._save(None))

    def poll(self, predicate: Callable[[], Any], interval: float, max_attempts: int) -> Any:
        if self.checkpoint.status is StepStatus.OPEN:
            own = self.run.task.code_policy
            self.run.pass_gate(self.run.effective(own))
            try:
                value = self._try(predicate, own)
            except _Failed as failed:
                self._poll_again(failed.error, own, interval, max_attempts)
            self.run.succeeded_under(self.run.effective(own))
            if not value:
                self._poll_again(None, own, interval, max_attempts)
            self._remember(self._save(value, own))
        return self._outcome()

    def require_no_transaction(self) -> None:
        if self.run.open_transactions():
            raise StepError(
                f"step {self.key!r} is inside an open transaction, whose rollback could not undo it: "
                "move it out of the transaction, or use step.run(..., atomic=True)"
            )

    def _try(self, function: Callable[[], Any], policy: Policy) -> Any:
        run, policy = self.run, self.run.effective(policy)
        if run.job.interruption and run.job.interruption.step == self.key:
            why, run.job.interruption = run.job.interruption.why, None
            raise _Failed(TimedOut(why))
        try:
            return run.within_limit(policy, function, self.key)
        except (StepError, TaskPredicate):
            raise
        except (Exception, asyncio.CancelledError) as error:
            raise _Failed(error) from None

    def _save(self, value: object, policy: Policy | None = None) -> Checkpoint:
        done = self.checkpoint._replace(status=StepStatus.DONE, value=self._encode(value))
        self.run.save(done, policy and self.run.effective(policy))
        return done

    def _encode(self, value: object) -> str:
        try:
            encoded: str = json.dumps(value)
        except Exception as error:
            raise StepError(
                f"step {self.key!r} ran, but its value cannot be saved as JSON: {error}"
            ) from error
        if len(encoded) > LARGEST_VALUE:
            raise StepError(
                f"step {self.key!r} ran, but its value has {len(encoded):,} bytes and the limit is "
                f"{LARGEST_VALUE:,}: store it elsewhere and return a reference"
            )
        return encoded

    def _outcome(self) -> Any:
        """The saved value, decoded on the first run too, so that every run sees the same types."""
        value = json.loads(self.checkpoint.value)
        if self.checkpoint.status is StepStatus.FAILED:
            self.run.turn.failed_step = self.key
            raise StepFailed(self.key, *value)
        return value

    def _retry_or_fail(self, error: BaseException, policy: Policy) -> NoReturn:
        self.run.catch_up()
        policy = self.run.effective(policy)
        setback = self.run.classify(error, policy)
        self._follow(setback, self._decide(setback, policy), error)

    def _poll_again(
        self, error: BaseException | None, policy: Policy, interval: float, most: int
    ) -> NoReturn:
        """A poll is a step with a fixed wait, for which "not yet" is one more transient failure."""
        self.run.catch_up()
        policy = self.run.effective(policy).override(
            backoff="fixed", delay=interval, delays=None, jitter="none", max_attempts=most
        )
        if error:
            setback = self.run.classify(error, policy)
            self._follow(setback, self._decide(setback, policy), error)
        not_yet = Setback(Cause.ERROR, "not yet", Verdict.TRANSIENT)
        self._follow(
            replace(not_yet, cause=Cause.POLL), self._decide(not_yet, policy.override(breaker=None)), None
        )

    def _decide(self, setback: Setback, policy: Policy) -> Decision:
        # The job's deadline ends the job, not the step. Only a policy of the step's own sets one for it.
        is_own = policy.name != self.run.policy.name
        progress = Progress(
            self.checkpoint.failures, started_at=self.checkpoint.started_at if is_own else None
        )
        return self.run.decide(setback, progress, policy)

    def _follow(self, setback: Setback, decision: Decision, error: BaseException | None) -> NoReturn:
        if isinstance(decision, Wait) and self.run.waits:
            self._wait(setback, decision, error)
        entry = self.run.entry(setback, decision, error, self.checkpoint.failures + 1, self.key)
        reason = decision.reason if isinstance(decision, Die) else Reason.EXHAUSTED
        outcome = (entry.failure.error_type, entry.failure.error_message or entry.why, reason, entry.why)
        failed = self.checkpoint._replace(
            status=StepStatus.FAILED, value=json.dumps(outcome), failures=decision.progress.failures
        )
        self.run.save(failed, entry=entry)
        self._remember(failed)
        self.run.turn.failed_step = self.key
        raise StepFailed(self.key, *outcome) from error

    def _wait(self, setback: Setback, wait: Wait, error: BaseException | None = None) -> NoReturn:
        run, why = self.run, f"step {self.key!r}: {wait.why}"
        decision: Decision = Wait(wait.until, why, run.job.progress)
        if cutoff := cutoff_before(wait.until, run.job.progress, run.policy):
            decision = replace(cutoff, why=f"{why}; {cutoff.why}")
        entry = run.entry(setback, decision, error, self.checkpoint.failures + 1, self.key)
        waiting = self.checkpoint._replace(failures=wait.progress.failures, until=wait.until)
        run.stop(Halt(decision, entry, error, waiting))

    def _remember(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = self.run.checkpoints[self.key] = checkpoint
        for observer in _observers:
            observer(self.run, self.key)


class _Failed(Exception):
    """Carries a step's own error out through its transaction."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _run_for(name: str) -> Run:
    run = current.get()
    if run is None or not run.task.follows_policy:
        raise StepError(f"step {name!r} is outside a ResilientTask, so there is no job to save it for")
    if run.turn.stopped:
        raise Suspend(run.turn.stopped.entry.why)
    if outer := current_step.get():
        raise StepError(f"step {name!r} is inside step {outer!r}: steps cannot be nested")
    if name in run.turn.steps:
        raise StepError(
            f"step {name!r} is reached twice in one run. Give each its own key, as in "
            'step.run(f"send-{item.id}", lambda: send(item))'
        )
    if len(run.turn.steps) >= MOST_STEPS:
        raise StepError(f"step {name!r} is past the limit of {MOST_STEPS:,} steps a job: split the job")
    return run


def _checkpoint(run: Run, kind: str, name: str, site: str, caller: sites.Caller) -> Checkpoint:
    run.turn.steps.add(name)
    saved = run.checkpoints.get(name)
    if saved and saved.kind != kind:
        _code_changed(run, f"step {name!r} was saved by step.{saved.kind}, and is now a step.{kind}")
    if (saved is None or saved.status is StepStatus.OPEN) and (lost := _lost_step(run, caller)):
        _code_changed(
            run, f"finished step {lost!r} is no longer in the code, and {name!r} may be its new form"
        )
    return saved or Checkpoint(name, kind, len(run.turn.steps), site, run.now())


def _lost_step(run: Run, caller: sites.Caller) -> str | None:
    """A finished step whose call has gone, unless the call at hand was there beside it already."""
    if run.lost_steps is None:
        run.lost_steps = [
            saved
            for saved in run.checkpoints.values()
            if saved.site and saved.kind == "run" and saved.status is not StepStatus.OPEN
            if saved.key not in run.turn.steps and not sites.still_written(saved.key, saved.site)
        ]
    for lost in run.lost_steps:
        site = caller.site()
        if lost.key not in run.turn.steps and not (site and sites.was_neighbour(site.key, lost.site)):
            return lost.key
    return None


def _code_changed(run: Run, why: str) -> NoReturn:
    run.stop(run.halt(Setback(Cause.ERROR, why, fatal=Reason.CODE_CHANGED)))
