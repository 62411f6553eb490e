"""A short chaos run, and the proof of a drop on a real Redis."""

import kombu
import redis

from tests.chaos.brokers import RedisBroker
from tests.chaos.trial import Trial


def test_no_job_is_lost_stuck_or_doubled_by_random_kills(tmp_path, django_db_blocker):
    with django_db_blocker.unblock():
        outcome = Trial("resilient", "redis", seed=1, jobs=400, kills=6, limit=150, patience=60).run(tmp_path)
    found = outcome.findings
    assert outcome.faults == {}, f"the record and the logs are in {tmp_path}"
    assert outcome.kills == {"child": 2, "worker": 2, "broker": 1, "database": 1}
    assert len(found["succeeded"] + found["dropped"] + found["never due"]) == 400
    assert found["finished chain"]
    assert found["finished chord"]


def test_a_real_redis_shows_which_message_was_popped_and_never_recorded():
    with RedisBroker() as broker, kombu.Connection(broker.url) as connection:
        queue = connection.SimpleQueue("celery")
        for name in ("acked", "dropped", "unacked", "queued"):
            queue.put("", headers={"id": name})
        queue.get_nowait().ack()
        with redis.Redis.from_url(broker.url) as client:
            client.brpop("celery")
        queue.get_nowait()
        assert broker.fates() == {"dropped": "dropped", "unacked": "held", "queued": "held"}
