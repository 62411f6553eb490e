"""The plugin as pytest loads it, in projects of their own."""

import pytest

from tests.manual.pages import ROOT, blocks, file_of

SETTINGS = """
INSTALLED_APPS = ["django_celery_resilient"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
"""
TESTS = """
import uuid
import pytest
from celery import shared_task
from celery_resilient import ResilientTask
from celery_resilient import step

@shared_task(base=ResilientTask)
def buggy():
    return {}["sku"]

@shared_task(base=ResilientTask)
def unsafe():
    step.run(str(uuid.uuid4()), int)

def test_unexpected(resilient):
    buggy.delay()
    resilient.drain()

def test_failing_for_the_same_cause(resilient):
    buggy.delay()
    resilient.drain()
    assert resilient.job().state == "succeeded"

def test_one_of_two_expected(resilient):
    first, _ = buggy.delay(), buggy.delay()
    resilient.drain()
    resilient.letter(first)

def test_expected(resilient):
    buggy.delay()
    resilient.drain()
    assert resilient.letter().error_type == "KeyError"

def test_allowed(resilient):
    resilient.allow_letters()
    buggy.delay()
    resilient.drain()

def test_unsafe(resilient):
    resilient.rerun_after_every_step()
    unsafe.delay()
    resilient.drain()

def test_misspelled_crash(resilient):
    resilient.crash_after("chrage")
    unsafe.delay()
    resilient.drain()

def test_everything_is_put_back():
    from celery import current_app
    assert current_app.connection_for_write().transport_cls == "amqp"
    assert type(current_app.backend).__name__ == "DisabledBackend"
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    return pytester


def test_surprises_fail_a_test_and_say_why(project):
    project.makepyfile(settings=SETTINGS, test_jobs=TESTS)
    ran = project.runpytest_subprocess("--ds=settings", "-v")
    ran.assert_outcomes(passed=3, failed=5)
    ran.stdout.fnmatch_lines(
        [
            "*_ test_unexpected _*",
            "Unexpected dead letter: test_jobs.buggy (unknown_error)*",
            "KeyError: 'sku'",
            "*_ test_failing_for_the_same_cause _*",
            "Unexpected dead letter*",
            "*_ test_one_of_two_expected _*",
            "test_jobs.unsafe is not safe to resume*",
            "No job finished a step 'chrage'*",
        ]
    )


def test_a_project_that_does_not_use_it_imports_none_of_it(project):
    project.makepyfile(
        """
        import sys

        def test_nothing(request):
            assert request.config.pluginmanager.has_plugin("celery_resilient")
            assert not {"celery", "kombu", "django", "celery_resilient"} & set(sys.modules)
        """
    )
    project.runpytest_subprocess("-p", "no:django").assert_outcomes(passed=1)


def test_the_manuals_example_passes(project):
    for block in blocks(ROOT / "docs" / "testing.md", "python"):
        (project.path / file_of(block)[0]).write_text(block)
    project.makepyfile(settings=SETTINGS)
    project.runpytest_subprocess("--ds=settings").assert_outcomes(passed=3)
