import pytest
from django.http import Http404
from prometheus_client.parser import text_string_to_metric_families

from django_celery_resilient import metrics, times
from tests.commands import shop


def test_the_view_is_closed_until_there_is_a_token(rf):
    with pytest.raises(Http404):
        metrics.view(rf.get("/", headers={"Authorization": "Bearer "}))


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic sesame", "Bearer sésame"])
def test_a_wrong_token_is_refused(rf, settings, header):
    settings.CELERY_RESILIENT_METRICS_TOKEN = "sesame"
    assert metrics.view(rf.get("/", headers={"Authorization": header})).status_code == 401


def test_the_gauges_say_what_the_ledger_holds(db, rf, settings, now):
    settings.CELERY_RESILIENT_METRICS_TOKEN = "sesame"
    shop.letters(2, task_name='a "task"\n')
    shop.letter(status="resolved")
    shop.jobs(2, due_at=times.now(-42))
    shop.job("unnotified")
    shop.open_circuit("a")
    shop.open_circuit("b")

    text = metrics.view(rf.get("/", headers={"Authorization": "Bearer sesame"})).content.decode()

    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {each.name.removeprefix("celery_resilient_"): (each.labels, each.value) for each in samples} == {
        "open_letters": ({"policy": "shop-erp", "task_name": 'a "task"\n', "reason": "exhausted"}, 2),
        "jobs": ({"policy": "shop-erp", "state": "waiting"}, 3),
        "overdue_seconds": ({}, 42),
        "runnable_jobs": ({"queue": "celery"}, 2),
        "blocked_jobs": ({"queue": "celery"}, 0),
        "oldest_runnable_seconds": ({"queue": "celery"}, 42),
        "breakers": ({"policy": "shop-erp", "state": "open"}, 2),
        "pauses": ({}, 0),
        "workers": ({}, 0),
    }
