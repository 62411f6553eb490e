import pytest
from celery import Celery, current_app
from django.core.checks import run_checks
from django.db import connection
from django.urls import get_script_prefix, set_script_prefix

from celery_resilient import Policy, ResilientTask, TrackedTask
from django_celery_resilient.models import RetryPolicy

BILLING = Policy("checks-billing", max_attempts=3)


@pytest.fixture
def app():
    previous = current_app._get_current_object()
    yield Celery("checked")
    previous.set_current()


def add(app, name="mine", base=ResilientTask, **options):
    def body():
        pass

    app.task(name=f"checked.{name}", base=base, shared=False, **options)(body)


def found(databases=()):
    """Other tests' shared tasks join every app, and are no concern here."""
    messages = run_checks(tags=["celery_resilient"], databases=databases)
    own = [each for each in messages if "checked." in str(each) or not (each.obj or each.id.endswith("E002"))]
    return [(each.id.removeprefix("celery_resilient."), f"{each.msg} {each.hint}") for each in own]


def test_a_sound_project_gets_no_message(app):
    add(app, policy=BILLING, key=lambda: 1, max_retries=3, autoretry_for=(OSError,), client="own attribute")
    add(app, "named", policy="checks-billing")
    add(app, "usual")
    assert found() == []


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"policy": "checks-biling"}, "W003", "Did you mean 'checks-billing'?"),
        ({"policy": "zzz"}, "W003", "write Policy('zzz')"),
        ({"polcy": "x"}, "W004", "Did you mean 'policy'?"),
        ({"partion": len}, "W004", "Did you mean 'partition'?"),
        ({"base": TrackedTask, "replayble": False}, "W004", "Did you mean 'replayable'?"),
        ({"max_attempts": 3}, "W004", "policy=Policy(..., max_attempts=...)"),
        ({"key": "order_id"}, "W002", "not one of its parameters"),
        ({"uniqe": True}, "W004", "Did you mean 'unique'?"),
        ({"policy": BILLING.override(delay=1)}, "E002", "Different policies are named 'checks-billing'"),
        ({"base": TrackedTask, "policy": BILLING}, "E003", "base=ResilientTask"),
        ({"base": None, "policy": BILLING}, "E003", "base=ResilientTask"),
    ],
)
def test_a_slip_in_a_task_is_named(app, options, code, words):
    add(app, **options)
    [(reported, text)] = found()
    assert reported == code
    assert words in text


@pytest.mark.django_db
def test_a_policy_that_is_set_in_the_admin_is_known_to_the_database_checks(app):
    add(app, policy="only-there")
    RetryPolicy.objects.create(name="only-there")
    assert len(found(databases=["default"])) == 1
    RetryPolicy.objects.update(max_attempts=2)
    assert found(databases=["default"]) == []


@pytest.mark.parametrize(
    ("name", "value", "code", "words"),
    [
        ("CELERY_RESILIENT_LEASE", "20", "E001", "must be seconds or a timedelta"),
        ("CELERY_RESILIENT_LEASE", 0, "E001", "at least 1 second"),
        ("CELERY_RESILIENT_MAIL", "no", "E001", "True or False"),
        ("CELERY_RESILIENT_FLOWER_URL", "flower:5555", "E001", "must start with"),
        ("CELERY_RESILIENT_LEESE", 5, "W001", "Did you mean 'CELERY_RESILIENT_LEASE'?"),
        ("CELERY_RESILENT_MAIL", False, "W001", "Did you mean 'CELERY_RESILIENT_MAIL'?"),
    ],
)
def test_a_slip_in_the_settings_is_named(app, settings, name, value, code, words):
    setattr(settings, name, value)
    settings.CELERY_RESULT_EXPIRES = settings.CELERY_RESULT_CACHE_MAX = 1
    [(reported, text)] = found()
    assert reported == code
    assert words in text


def test_a_task_module_that_cannot_be_imported_is_a_warning(app):
    app.conf.imports = ["no_such_module"]
    assert [code for code, _ in found()] == ["W002"]


def test_importing_the_tasks_keeps_the_requests_url_prefix(app):
    set_script_prefix("/shop/")
    found()
    prefix = get_script_prefix()
    set_script_prefix("/")
    assert prefix == "/shop/"


def test_an_unsupported_database_is_an_error(app, monkeypatch):
    monkeypatch.setattr(connection, "vendor", "oracle")
    [(check, text)] = found()
    assert check == "E004"
    assert "The ledger needs PostgreSQL" in text


@pytest.mark.parametrize("lacking", ["supports_update_conflicts", "has_select_for_update_skip_locked"])
def test_a_server_that_is_too_old_is_an_error(app, db, monkeypatch, lacking):
    assert found(["default"]) == []
    monkeypatch.setattr(connection, "vendor", "mysql")
    monkeypatch.setattr(connection.features, "has_select_for_update_skip_locked", True)
    monkeypatch.setattr(connection.features, lacking, False)
    [(_, text)] = found(["default"])
    assert ("lacks upserts" if "conflicts" in lacking else "lacks SKIP LOCKED") in text
