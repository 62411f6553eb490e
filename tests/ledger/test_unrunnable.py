"""Claimed jobs that a worker can neither run nor publish."""

from unittest import mock

import pytest
from celery import Celery
from celery.exceptions import NotRegistered

from celery_resilient.core.decision import Reason
from celery_resilient.core.records import Outcome
from celery_resilient.core.states import State
from celery_resilient.execution import unrunnable
from celery_resilient.ledger import ledger
from celery_resilient.worker import publisher
from tests.ledger.support import claim, lane_of, row, store


def test_a_success_that_celery_has_not_heard_of_waits_for_a_worker_that_has_its_task():
    job = claim()
    job.outcome = Outcome(State.SUCCEEDED)
    ledger().jobs.record_outcome(job, job.outcome)
    unrunnable.dead_letter(job, Reason.UNREGISTERED, NotRegistered("ship"))
    assert (row(job).state, row(job).outcome) == ("unnotified", "succeeded")


def test_a_job_that_the_broker_refuses_blocks_no_other():
    refused, behind = store(2, via_broker=True)
    app, lane = Celery(broker="memory://", set_as_current=False), lane_of(refused, State.QUEUED)

    def refuse_one(_app, _producer, claimed):
        if claimed.job.id == refused.id:
            raise LookupError("no such exchange")

    with mock.patch.object(publisher, "publish", refuse_one):
        with pytest.raises(LookupError):
            publisher.publish_due(app, lane, "w1", set())
        publisher.publish_due(app, lane, "w1", set())
    assert (row(refused).state, row(behind).state) == ("waiting", "published")
    assert row(refused).attempts.get().error_message == "no such exchange"
