"""What code can ask of a `Job`: its progress and its result."""

import json
from datetime import date
from io import StringIO

import pytest
from celery import shared_task
from django.core import serializers
from django.core.management import call_command
from django.urls import reverse

from celery_resilient import PermanentError, ResilientTask, TrackedTask, step
from django_celery_resilient.models import Job, JobProgress
from django_celery_resilient.operations import jobs

pytestmark = pytest.mark.django_db


@shared_task(base=ResilientTask, bind=True, keep_result=True, key="name")
def export(self, name, rows=3, api_key="", sleep=0):
    for row in range(1, rows + 1):
        self.progress(row, 4, note=f"<b>{name}</b> {api_key}".strip())
    if sleep:
        step.delay("rest", sleep)
    if name == "broken":
        raise PermanentError(name)
    return object() if name == "odd" else {"rows": rows, "on": date(2030, 1, 2)}


@shared_task(base=TrackedTask)
def forgetful():
    return 7


@pytest.mark.parametrize("start", [export.delay, export.now])
def test_a_job_has_its_last_progress_and_its_result(resilient, start):
    start("march")
    resilient.drain()
    job = Job.objects.get(key="march")
    assert (job.state, job.result) == ("succeeded", {"rows": 3, "on": date(2030, 1, 2)})
    assert (job.progress.done, job.progress.total, job.progress.percent) == (3, 4, 75)
    [copy] = serializers.deserialize("json", serializers.serialize("json", [job]))
    assert copy.object.result == job.result


def test_a_job_that_has_not_succeeded_or_keeps_nothing_has_no_result(resilient):
    results = [export.delay("broken"), export.delay("asleep", sleep=100), forgetful.delay()]
    resilient.advance(1)
    resilient.letter()
    rows = [resilient.job(result).row for result in results]
    assert [row.result for row in rows] == [None] * 3
    assert [row.progress and row.progress.done for row in rows] == [3, 3, None]


def test_a_result_that_cannot_be_kept_makes_a_letter(resilient):
    export.delay("odd")
    resilient.drain()
    assert resilient.letter().completed


def test_progress_for_every_row_costs_no_query_for_each(resilient, django_assert_max_num_queries):
    export.delay("large", rows=5000)
    with django_assert_max_num_queries(50):
        resilient.drain()
    assert Job.objects.get().progress.percent == 100


def test_the_page_and_the_command_show_a_bar_and_the_note_as_text(resilient, admin_client):
    export.delay("march")
    resilient.drain()
    page = admin_client.get(reverse("admin:django_celery_resilient_job_change", args=[Job.objects.get().pk]))
    call_command("resilient", "show", "march", stdout=(text := StringIO()))
    call_command("resilient", "show", "march", "--json", stdout=(data := StringIO()))
    assert '<progress max="100" value="75"' in page.text
    assert "3 of 4 · &lt;b&gt;march&lt;/b&gt;" in page.text
    assert "[###############.....] 3 of 4: <b>march</b>" in text.getvalue()
    assert json.loads(data.getvalue())[0]["progress"]["done"] == 3


def test_the_note_of_a_job_that_has_secrets_is_masked(resilient):
    export.delay("march", api_key="sk_live_123456")
    resilient.drain()
    assert str(Job.objects.get().progress) == "3 of 4: ********"


def test_erasing_a_job_erases_its_progress(resilient):
    export.delay("march")
    resilient.drain()
    jobs.erase("march")
    assert not JobProgress.objects.exists()


def test_a_task_that_is_called_as_a_function_may_report():
    assert export("direct")["rows"] == 3


@pytest.mark.parametrize("arguments", [(-1,), (0.5,), ("3",), (None,), (1, -2), (2**63,), (float("nan"),)])
def test_progress_refuses_what_is_not_a_count(arguments):
    with pytest.raises(ValueError, match="must be a whole number"):
        export.progress(*arguments)
