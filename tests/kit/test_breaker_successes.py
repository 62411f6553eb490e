"""Each way in which a job can succeed counts for its policy's breaker."""

import pytest
from celery import shared_task

from celery_resilient import Breaker, Policy, ResilientTask
from django_celery_resilient.models import Circuit

pytestmark = pytest.mark.django_db


@shared_task(base=ResilientTask, policy=Policy("kit-counted", delay=600, breaker=Breaker(failures=3)))
def call_out(fails):
    if fails:
        raise ConnectionError("down")


@pytest.mark.parametrize("start", ["delay", "now"])
@pytest.mark.parametrize(("successes", "state"), [(0, "open"), (3, "closed")])
def test_successes_between_failures_keep_the_breaker_closed(resilient, start, successes, state):
    for _ in range(3):
        for _ in range(successes):
            getattr(call_out, start)(False)
        resilient.advance(1)
        call_out.delay(True)
        resilient.advance(1)
    assert Circuit.objects.get().state == state
