import dataclasses

import pytest

from celery_resilient.signals import Event, announce, job_dead

EVENT = Event(reason="permanent", why="HTTP 404 is permanent", job_id="1", task_id="7", task_name="ship")


def test_a_failing_receiver_is_contained_and_the_others_still_hear():
    heard = []

    def broken(**_):
        raise RuntimeError("pager is down")

    def listening(sender, event, **_):
        heard.append((sender, event))

    job_dead.connect(broken)
    job_dead.connect(listening)
    announce(job_dead, EVENT)
    assert heard == [("ship", EVENT)]


def test_the_log_record_holds_the_events_fields(caplog):
    announce(job_dead, EVENT)
    [record] = [record for record in caplog.records if record.name == "celery_resilient"]
    assert record.getMessage() == "ship[7] is a dead letter (permanent): HTTP 404 is permanent"
    assert record.resilient == {"event": "job_dead", **dataclasses.asdict(EVENT)}


def test_an_event_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        EVENT.why = "changed"
