"""Jobs that need an encryption key which this worker lacks.

Such a job is labelled with the key's id, which moves it to a lane of its own. Only workers that have the key
claim from that lane, so the job is read once by those that cannot run it, and holds up no other.
"""

import logging
from functools import cache

from celery_resilient.core import encryption
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import Claim, Job, Labels
from celery_resilient.ledger import ledger

logger = logging.getLogger("celery_resilient")


def can_read(lane: Lane) -> bool:
    return lane.needs_keys is None or set(lane.needs_keys.split()).issubset(encryption.key_ids())


def without_unreadable(claims: list[Claim]) -> list[Claim]:
    """Give back the jobs whose message or outcome this worker cannot decrypt, and return the rest."""
    readable, unreadable = [], []
    for claim in claims:
        job = claim.job
        key_id = encryption.missing_key_of(claim.stored_message) or (
            job.outcome and encryption.missing_key_of(job.outcome.value)
        )
        if key_id:
            relabel(job, key_id)
            unreadable.append(job)
        else:
            readable.append(claim)
    if unreadable:
        ledger().jobs.unclaim(unreadable)
        ledger().flow.refund(unreadable)
    return readable


def relabel(job: Job, key_id: str) -> None:
    job.labels = needing(job.labels, key_id)
    ledger().queue.relabel(job)


def needing(labels: Labels, key_id: str) -> Labels:
    """Add the key to those that a job is known to need."""
    _warn_once(key_id)
    return labels._replace(needs_keys=" ".join(sorted({*(labels.needs_keys or "").split(), key_id})))


@cache
def _warn_once(key_id: str) -> None:
    logger.warning("This worker lacks encryption key %s, so it leaves the jobs that need it waiting", key_id)
