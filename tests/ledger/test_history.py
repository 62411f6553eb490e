"""A job that waits without end keeps a history of bounded length."""

import pytest

from celery_resilient.core.decision import Cause
from celery_resilient.ledger import ledger
from django_celery_resilient.ledger import pruning
from django_celery_resilient.models import Attempt
from tests.ledger.support import claim, dispatch, entry


@pytest.mark.parametrize("cause", [Cause.REQUEUE, Cause.SNOOZE])
def test_only_the_first_and_the_last_attempts_are_kept(cause, monkeypatch):
    for name, size in {"_FIRST_ATTEMPTS": 2, "_LAST_ATTEMPTS": 5, "_TRIM_EVERY": 4}.items():
        monkeypatch.setattr(pruning, name, size)
    job = claim()
    for _ in range(20):
        assert ledger().jobs.reschedule(job, entry(after=0, cause=cause))
        [job] = [each.job for each in dispatch()]
    assert list(Attempt.objects.values_list("sequence", flat=True)) == [1, 2, 16, 17, 18, 19, 20]
