"""A short chaos run."""

from tests.chaos.trial import Trial


def test_no_job_is_lost_stuck_or_doubled_by_random_kills(tmp_path, django_db_blocker):
    with django_db_blocker.unblock():
        sizes = {"jobs": 400, "kills": 6, "limit": 150, "patience": 60}
        outcome = Trial("resilient", "redis", seed=1, with_backlogs=False, **sizes).run(tmp_path)
    found = outcome.findings
    assert outcome.faults == {}, f"the record and the logs are in {tmp_path}"
    assert outcome.kills == {"child": 2, "worker": 2, "broker": 1, "database": 1}
    assert len(found["succeeded"]) == 400
    assert found["finished chain"]
    assert found["finished chord"]
