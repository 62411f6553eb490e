"""`step.wait_for`: receiving a signal, or waiting in the ledger until one comes."""

from typing import Any, NoReturn

from celery_resilient.core.checkpoints import StepStatus
from celery_resilient.core.decision import Cause
from celery_resilient.core.durations import in_words
from celery_resilient.core.workflows import signal_gate
from celery_resilient.errors import StepError
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.steps.engine import Step


def wait_for(step: Step, name: str, timeout: float | None) -> Any:
    """A signal that has come is received even if the job looks for it only after the timeout."""
    if step.checkpoint.status is StepStatus.OPEN:
        step.context.require_worker(f"step {step.key!r} waits for a signal")
        if not (step.context.durable and _receive(step, signal_gate(name))):
            _wait(step, name, timeout)
    return step.outcome()


def _wait(step: Step, name: str, timeout: float | None) -> NoReturn:
    context = step.context
    until = None if timeout is None else step.checkpoint.started_at + timeout
    if until is not None and (context.now() >= until or not context.durable):
        step.time_out(f"no signal {name!r} came within {in_words(timeout or 0)}")
    if not context.durable:
        raise StepError(
            f"step {step.key!r} would wait for ever: no signal can reach a task in eager mode, or one that "
            "is called as a function. In a test, use the `resilient` fixture"
        )
    step.hold(Cause.SIGNAL, f"waits for signal {name!r}", signal_gate(name), until)


def _receive(step: Step, gate: str) -> bool:
    signals, job = ledger().signals, step.context.job
    with step.context.decrypting():
        signal = retry_until_available(signals.first_pending, job, gate)
    if signal:
        done = step.changed(status=StepStatus.DONE, value=signal.value)
        step.context.require_held(retry_until_available(signals.receive, job, signal.id, done))
        step.remember(done)
    return bool(signal)
