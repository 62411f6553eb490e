"""The jobs that live workers cannot run for want of an encryption key."""

from collections import Counter
from collections.abc import Iterable

from celery_resilient.core.lanes import Lane
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Job
from django_celery_resilient.queries import overview


def unreadable_jobs(lanes: Iterable[Lane]) -> Counter[tuple[str, str]]:
    """For each worker's name and id of a key that it lacks, how many jobs on its queues need that key."""
    found: Counter[tuple[str, str]] = Counter()
    for lane in lanes:
        if not lane.needs_keys:
            continue
        jobs = Job.objects.using(write_alias()).filter(state=lane.state, lane=lane.id).count()
        for name, queues, own in overview.live_workers().values_list("hostname", "queues", "key_ids"):
            lacked = set(lane.needs_keys.split()) - set(own or ()) if lane.queue in queues else ()
            found.update({(name, key_id): jobs for key_id in lacked})
    return found
