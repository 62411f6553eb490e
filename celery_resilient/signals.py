"""Signals and log records for what happens to jobs. An error in a receiver is only logged."""

import logging
from dataclasses import dataclass
from typing import Self

from celery.utils.dispatch import Signal

from celery_resilient.core.records import AttemptRecord, Job

logger = logging.getLogger("celery_resilient")

job_retrying = Signal(name="job_retrying", providing_args={"event"})
job_dead = Signal(name="job_dead", providing_args={"event"})
job_replayed = Signal(name="job_replayed", providing_args={"event"})
breaker_changed = Signal(name="breaker_changed", providing_args={"event"})


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """What every signal passes as `event`, and every log record holds as `resilient`. Secrets are masked."""

    reason: str
    """The cause of a wait, the reason of a letter, or a breaker's new state."""
    why: str
    policy: str = ""
    partition: str = ""
    job_id: str = ""
    task_id: str = ""
    task_name: str = ""
    key: str = ""
    attempt: int = 0
    error_type: str = ""
    error_message: str = ""
    until: float | None = None
    """The next attempt or probe, in seconds since the epoch."""

    @classmethod
    def of(cls, job: Job, reason: str, record: AttemptRecord) -> Self:
        labels = job.labels
        return cls(
            reason=reason,
            why=record.why,
            policy=labels.policy,
            partition=labels.partition,
            job_id=job.id,
            task_id=labels.task_id,
            task_name=labels.task_name,
            key=labels.key or "",
            attempt=record.number,
            error_type=record.error.error_type,
            error_message=record.error.error_message,
            until=record.until,
        )


_LOGGED_AS = {
    job_retrying: (logging.INFO, "waits"),
    job_dead: (logging.WARNING, "is a dead letter"),
    job_replayed: (logging.INFO, "is replayed"),
    breaker_changed: (logging.WARNING, "changed"),
}


def announce(signal: Signal, event: Event) -> None:
    """Log the event and send its signal. The sender is the task's name, or the policy's for a breaker."""
    level, verb = _LOGGED_AS[signal]
    if logger.isEnabledFor(level):
        subject = f"{event.task_name}[{event.task_id}]" if event.job_id else f"Breaker {event.policy}"
        details = {"event": signal.name} | {name: getattr(event, name) for name in event.__slots__}
        logger.log(
            level, "%s %s (%s): %s", subject, verb, event.reason, event.why, extra={"resilient": details}
        )
    signal.send(sender=event.task_name or event.policy, event=event)
