import subprocess
import sys

import django.db
import httpx
import pytest
import requests
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from celery_resilient.classify import Finding, class_name, classify, register_rule, stages
from celery_resilient.errors import PermanentError, TransientError
from tests.classify.support import (
    NOW,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
)


class ErpLocked(Exception):
    pass


@pytest.fixture(autouse=True)
def no_project_rules(monkeypatch):
    monkeypatch.setattr(stages, "_project_rules", [])


def verdict(error, **options):
    return classify(error, now=NOW, **options).verdict


def caused(error, cause):
    error.__cause__ = cause
    return error


def test_a_plain_error_is_unknown():
    assert classify(KeyError("secret"), now=NOW) == Finding(None, "KeyError is not known to any rule")


def test_what_the_task_declares_outranks_the_policy():
    finding = classify(TransientError(retry_after=200_000), now=NOW, fail_on=["Exception"])
    assert (finding.verdict, finding.retry_after) == (TRANSIENT, 200_000)
    assert verdict(PermanentError(), retry_on=["Exception"]) is PERMANENT


def test_each_stage_outranks_the_next():
    error = ConnectionError()
    assert verdict(error) is TRANSIENT
    register_rule(lambda _: TIMEOUT)
    assert verdict(error) is TIMEOUT
    assert verdict(error, task_rule=lambda _: None) is TIMEOUT
    assert verdict(error, task_rule=lambda _: PERMANENT) is PERMANENT
    assert verdict(error, task_rule=lambda _: PERMANENT, retry_on=["OSError"]) is TRANSIENT


def test_the_nearest_class_wins_and_fail_on_wins_a_tie():
    assert verdict(KeyError(), retry_on=["KeyError"], fail_on=["LookupError"]) is TRANSIENT
    assert verdict(KeyError(), retry_on=["LookupError"], fail_on=["KeyError"]) is PERMANENT
    assert verdict(KeyError(), retry_on=["KeyError"], fail_on=["builtins.KeyError"]) is PERMANENT


@pytest.mark.parametrize(
    ("error", "name", "matches"),
    [
        (httpx.ConnectError(""), "httpx.ConnectError", True),
        (requests.ConnectTimeout(), "requests.ConnectionError", True),
        (django.db.OperationalError(), "django.db.OperationalError", True),
        (SoftTimeLimitExceeded(), "celery.exceptions.SoftTimeLimitExceeded", True),
        (ErpLocked(), class_name(ErpLocked), True),
        (ConnectionError(), "requests.ConnectionError", False),
        (requests.ConnectionError(), "redis.ConnectionError", False),
        (requests.ConnectionError(), "ConnectionError", False),
        (KeyError(), "never.imported.KeyError", False),
    ],
)
def test_a_name_matches_as_people_type_it_but_only_in_its_package(error, name, matches):
    assert (verdict(error, fail_on=[name]) is PERMANENT) is matches


def test_the_reason_names_the_users_rule():
    @register_rule
    def erp(error):
        return TRANSIENT

    assert classify(ErpLocked(), now=NOW).why == "ErpLocked is transient (the project's rule erp)"
    assert classify(ErpLocked(), now=NOW, task_rule=erp).why == "ErpLocked is transient (the task's classify)"


@pytest.mark.parametrize("rule", [lambda error: int(str(error)), str, lambda _: False])
def test_a_broken_rule_is_logged_without_secrets_and_passed_over(rule, caplog):
    register_rule(rule)
    assert verdict(ConnectionError("hunter2"), task_rule=rule) is TRANSIENT
    assert [record.name for record in caplog.records] == ["celery_resilient"] * 2
    assert "hunter2" not in caplog.text


def test_an_error_whose_attributes_all_raise_is_survived():
    class Hostile(requests.HTTPError):
        def __getattribute__(self, name):
            raise RuntimeError

        def __str__(self):
            raise RuntimeError

    assert verdict(Hostile()) is None
    assert verdict(Hostile(), retry_on=["OSError"]) is TRANSIENT


def test_a_cause_is_followed_even_round_a_cycle_but_a_context_is_not():
    assert verdict(caused(ErpLocked(), ConnectionError())) is TRANSIENT
    assert classify(caused(ErpLocked(), TransientError(retry_after=5)), now=NOW).retry_after == 5
    looped = ErpLocked()
    assert verdict(caused(looped, caused(KeyError(), looped))) is None
    bug = KeyError()
    bug.__context__ = ConnectionError()
    assert verdict(bug) is None


@pytest.mark.parametrize("error", [SoftTimeLimitExceeded(), TimeLimitExceeded(5)])
def test_celerys_time_limits_are_timeouts(error):
    assert verdict(error) is TIMEOUT


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (BrokenPipeError(), TRANSIENT),
        (TimeoutError(), TIMEOUT),
        (KeyError(), None),
        (PermanentError(), PERMANENT),
    ],
)
def test_the_least_hopeful_member_speaks_for_a_group(other, expected):
    assert verdict(ExceptionGroup("", [ConnectionError(), ExceptionGroup("", [other])])) is expected


def test_a_groups_members_meet_the_policy_and_the_longest_wait_holds():
    group = ExceptionGroup("", [TransientError(retry_after=3), TransientError(retry_after=9), KeyError()])
    caused(group.exceptions[2], group)
    finding = classify(group, now=NOW, retry_on=["KeyError"])
    assert (finding.verdict, finding.retry_after) == (TRANSIENT, 9)


def test_the_classifier_imports_no_client_library():
    script = "import sys, celery_resilient.classify; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"requests", "httpx", "psycopg", "redis", "botocore", "grpc", "smtplib"} & set(loaded)
