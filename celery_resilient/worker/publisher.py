"""Publishing the due jobs that only the broker can deliver."""

from collections.abc import Iterable
from datetime import UTC, datetime

from celery import Celery
from kombu import Producer
from kombu.common import Broadcast
from kombu.exceptions import OperationalError

from celery_resilient import outages
from celery_resilient.core import clock
from celery_resilient.core.decision import Cause
from celery_resilient.core.identity import HEADER, KEY_HEADER, JobRef, derived_id
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import AttemptRecord, Claim, Finished
from celery_resilient.core.states import State
from celery_resilient.execution import error_text, missing_keys
from celery_resilient.ledger import ledger
from celery_resilient.outages import retry_until_available
from celery_resilient.policy import DEFAULTS
from celery_resilient.worker.threads import Loop

_BATCH = 100
_AFTER_FAILURE = 2.0
_AFTER_REFUSAL = 10.0
_UNTIL_WOKEN = 3600.0


class Publisher(Loop):
    def __init__(self, app: Celery, worker_id: str, tokens: set[str]) -> None:
        super().__init__()
        self._app, self._worker_id, self._tokens = app, worker_id, tokens
        self._lanes: set[Lane] = set()
        self._failed_until: dict[Lane, float] = {}

    def note(self, lanes: Iterable[Lane]) -> None:
        self._lanes.update([lane for lane in lanes if self._failed_until.get(lane, 0) <= clock.now()])
        if self._lanes:
            self.wake()

    def round(self) -> float:
        for lane in tuple(self._lanes):
            self._lanes.discard(lane)
            try:
                has_more = publish_due(self._app, lane, self._worker_id, self._tokens)
            except Exception as error:
                outages.broker.failed(error)
                self._failed_until[lane] = clock.now() + _AFTER_FAILURE
            else:
                self._lanes.update([lane] * has_more)
        return 0 if self._lanes else _UNTIL_WOKEN


def publish_due(app: Celery, lane: Lane, worker_id: str, tokens: set[str]) -> bool:
    """Publish a batch of the lane's due jobs, and say whether it may have more.

    Raises the broker's errors.
    """
    # Without a confirmation, a job would count as published although RabbitMQ had refused or lost it.
    with app.connection_for_write(heartbeat=0, transport_options={"confirm_publish": True}) as connection:
        producer = Producer(connection.ensure_connection(max_retries=0).default_channel, auto_declare=False)
        claims, _ = retry_until_available(ledger().queue.claim, lane, worker_id, _BATCH, 0, DEFAULTS)
        has_more = len(claims) == _BATCH
        claims = retry_until_available(missing_keys.without_unreadable, claims)
        tokens.update(claim.job.token for claim in claims)
        published: list[Finished] = []
        try:
            for claim in claims:
                _publish_or_put_off(app, producer, claim)
                published.append(
                    Finished.of(claim.job, State.PUBLISHED, DEFAULTS.keep_succeeded, has_steps=True)
                )
        finally:
            retry_until_available(ledger().jobs.finish, published)
            retry_until_available(ledger().jobs.unclaim, [claim.job for claim in claims[len(published) :]])
            tokens.difference_update(claim.job.token for claim in claims)
    outages.broker.over()
    return has_more


def _publish_or_put_off(app: Celery, producer: Producer, claim: Claim) -> None:
    """Publish it. A job that the broker refuses waits apart, with the reason in its history."""
    try:
        publish(app, producer, claim)
    except (*producer.connection.connection_errors, OperationalError):
        raise
    except Exception as error:
        now, info = clock.now(), error_text.error_info(error)
        record = AttemptRecord(
            1, Cause.NOTIFY, "the broker refused it", now, now + _AFTER_REFUSAL, error=info
        )
        retry_until_available(ledger().jobs.reschedule, claim.job, record)
        raise


def publish(app: Celery, producer: Producer, claim: Claim) -> None:
    """Publish a stored message as Celery would have.

    It carries a job id that derives from this job's, so a worker that has this package knows a second copy.
    """
    job, message, queues = claim.job, claim.message(), app.amqp.queues
    exchange, routing_key = (
        message.route if job.labels.via_broker and message.route else ("", job.labels.queue)
    )
    queue = (
        job.labels.queue
        and (job.labels.queue in queues or queues.create_missing)
        and queues[job.labels.queue]
    )
    exchanges = [
        each.exchange for each in queues.values() if each.exchange and each.exchange.name == exchange
    ]
    is_early = claim.due_at > clock.now() and claim.waited_for
    headers = {
        HEADER: str(JobRef(derived_id(job.id, job.replays, "published"))),
        "retries": job.progress.failures + job.progress.retries,
        "eta": datetime.fromtimestamp(claim.due_at, UTC).isoformat() if is_early else None,
    } | ({"expires": None} if job.replays else {})
    if job.progress.started_at:
        headers[KEY_HEADER] = job.idempotency_key
    producer.publish(
        message.body,
        exchange=exchange,
        routing_key=routing_key,
        declare=[queue] if queue and not isinstance(queue, Broadcast) else exchanges[:1],
        headers=message.headers | headers,
        content_type=message.content_type or "application/data",
        content_encoding=message.content_encoding,
        compression=message.compression,
        expiration=job.progress.expires_at and max(job.progress.expires_at - clock.now(), 0),
        **message.properties,
    )
