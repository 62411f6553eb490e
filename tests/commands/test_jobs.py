from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError

from celery_resilient.core import states
from django_celery_resilient import conf, maintenance, times
from django_celery_resilient.ledger import circuits, pruning
from django_celery_resilient.models import Action, Circuit, DeadLetter, Job, Pause, ReplayBatch, Step
from django_celery_resilient.operations import batches, gates, jobs
from tests.commands import shop
from tests.commands.shop import fresh

pytestmark = pytest.mark.usefixtures("ledger", "now")


def test_run_now_ends_only_waits():
    waiting, held = shop.job(), shop.job("held", gate="pause:1")
    assert jobs.run_now(Job.objects.all(), actor="ann") == 1
    assert (fresh(waiting).due_at, fresh(held).state) == (times.now(), "held")
    assert list(Action.objects.values_list("verb", "job_id")) == [("run_now", waiting.pk)]


def test_postponing_makes_a_queued_job_wait_and_brings_nothing_forward():
    later, queued, held = shop.job(), shop.job("queued", due_at=times.now()), shop.job("held", gate="pause:1")
    shop.job("running")
    assert jobs.postpone(Job.objects.all(), timedelta(minutes=1)) == 2
    assert fresh(later).due_at == times.now(3600)
    for job in map(fresh, (queued, held)):
        assert (job.state, job.due_at, job.gate) == ("waiting", times.now(60), None)


def test_cancelling_stops_pending_jobs_and_denies_a_running_one_its_next_attempt():
    queued, running, unnotified = shop.job("queued"), shop.job("running"), shop.job("unnotified")
    assert jobs.cancel(Job.objects.all()) == 2
    assert fresh(queued).state == "cancelled"
    assert (fresh(running).state, bool(fresh(running).cancel_requested_at)) == ("running", True)
    assert fresh(unnotified).state == "unnotified"
    assert jobs.cancel(Job.objects.all(), force=True) == 1
    assert (fresh(running).state, fresh(running).revoked) == ("running", True)


def test_a_cancelled_replay_is_an_open_letter_again():
    letter = shop.letter()
    DeadLetter.objects.all().replay()
    jobs.cancel(Job.objects.all())
    assert (fresh(letter).status, fresh(letter).job.state) == ("open", "dead")


def test_erasing_a_key_leaves_no_trace_of_it_but_spares_other_jobs():
    shop.steps(shop.letter().job, a="done")
    DeadLetter.objects.all().discard("order-7 was Ann's")
    spared = {shop.job("running"), shop.job("succeeded", key="ORDER-7")}
    assert jobs.erase(" order-7 ", actor="ann") == 1
    assert set(Job.objects.all()) == spared
    assert not Step.objects.exists()
    assert not DeadLetter.objects.exists()
    assert [action.verb for action in Action.objects.all()] == ["discard", "erase"]
    assert "order-7" not in str(list(Action.objects.values()))


@pytest.mark.parametrize("filters", [{"key": "order-7"}, {"q": "Order 7"}])
def test_erasing_a_key_also_takes_it_out_of_batches_without_widening_them(filters):
    shop.letter(), shop.letter(key="order-8")
    batch, other = batches.start(filters), batches.start({"key": "order-8"})
    jobs.erase("order-7")
    stored = [fresh(batch).filters, *Action.objects.values_list("details", flat=True)]
    assert "order" not in str(stored).lower()
    assert not batches.matching(fresh(batch).filters, "replay").exists()
    assert fresh(other).filters == {"key": "order-8"}


def test_a_resumed_pause_has_its_jobs_released_by_a_worker():
    pause = gates.pause(policy=" shop-erp ", note="upgrade", actor="ann")
    held = shop.job("held", gate=pause.gate)
    assert pause.policy == "shop-erp"
    assert [gates.resume(Pause.objects.all(), actor="bob") for _ in range(2)] == [1, 0]
    maintenance.perform("pauses")
    assert fresh(held).state == "waiting"
    assert list(Action.objects.values_list("verb", "actor")) == [("pause", "ann"), ("resume", "bob")]


def test_a_pause_cannot_end_in_the_past():
    with pytest.raises(ValidationError, match="in the future"):
        gates.pause(until=times.now(-1))


def test_a_reset_breaker_releases_its_jobs():
    held = shop.job("held", gate=shop.open_circuit().gate)
    assert [gates.reset(Circuit.objects.all(), actor="ann") for _ in range(2)] == [1, 0]
    circuits.probe_and_ramp()
    assert (fresh(held).state, Action.objects.get().subject) == ("waiting", "shop-erp")


def test_pruning_takes_only_closed_jobs_whose_time_is_up():
    for state in states.CLOSED:
        shop.steps(shop.job(state, due_at=times.now()), a="done")
    kept = {shop.job("succeeded", due_at=times.now(1)), shop.job(due_at=times.now(-5)), shop.letter().job}
    assert jobs.prune() == len(states.CLOSED)
    assert set(Job.objects.all()) == kept
    assert not Step.objects.exists()


def test_workers_let_due_rows_gather_and_then_take_page_after_page(now, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    monkeypatch.setattr(pruning, "_A_TURN", 100)
    shop.jobs(7, "succeeded", due_at=times.now())
    assert maintenance.agenda().duties["prune succeeded"] == now.time + 10
    maintenance.perform("prune succeeded")
    assert not Job.objects.exists()


def test_old_batches_go_after_a_month_and_the_audit_after_a_year(now):
    batches.start({"task": "none"})
    now.time += conf.KEEP_CLOSED + 1
    jobs.prune()
    assert (ReplayBatch.objects.count(), Action.objects.count()) == (0, 1)
    now.time = maintenance.agenda().duties["prune audit"]
    maintenance.perform("prune audit")
    assert not Action.objects.exists()
