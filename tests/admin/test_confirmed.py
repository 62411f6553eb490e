"""An action does exactly what was confirmed, once, and says what it did."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from django.db import connections
from django.test import Client

from celery_resilient.policy import DEFAULTS
from django_celery_resilient import times
from django_celery_resilient.admin import bulk
from django_celery_resilient.models import Action, Circuit, DeadLetter, Job, Pause, ReplayBatch, RetryPolicy
from django_celery_resilient.operations import batches, jobs, letters, payloads, policies
from tests.admin.support import (
    change_job,
    confirm,
    make_attempt,
    make_job,
    make_letter,
    make_letters,
    submit,
    text,
    url,
)

pytestmark = pytest.mark.django_db


@pytest.fixture
def policy():
    declared = asdict(DEFAULTS.override(name="vendor", deadline=7200))
    return RetryPolicy.objects.create(name="vendor", declared=declared)


def touched():
    return set(Action.objects.exclude(job=None).values_list("job_id", flat=True))


@pytest.mark.parametrize("action", ["cancel", "run_now", "postpone"])
def test_jobs_that_start_to_wait_while_the_confirmation_is_open_are_left_out(admin_client, action):
    counted, later = [make_job() for _ in range(3)], [make_job(state="running") for _ in range(3)]
    page = admin_client.get(url(f"job_{action}", state="waiting"))
    for job in (counted[0], *later):
        change_job(job, state="waiting")
    submit(admin_client, page, seconds="2h")
    assert touched() == {job.pk for job in counted}


def test_a_batch_leaves_them_out_too(admin_client, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH", 1)
    counted, later = {make_job(), make_job()}, make_job(state="running")
    page = admin_client.get(url("job_cancel", state="waiting"))
    change_job(later, state="waiting")
    submit(admin_client, page)
    batch = ReplayBatch.objects.get()
    assert (batch.total, set(batches.matching(batch.filters, "cancel", batch.as_of))) == (2, counted)


def test_a_refused_form_keeps_its_count_and_a_job_that_moved_on_is_reported(admin_client):
    finishing, _, later = make_job(), make_job(), make_job(state="running")
    page = admin_client.get(url("job_postpone", state="waiting"))
    change_job(later, state="waiting")
    page = submit(admin_client, page, seconds="soon")
    assert "Postpone 2 jobs" in text(page)
    change_job(finishing, state="succeeded")
    assert "Postponed 1 job. 1 was passed over" in text(submit(admin_client, page, seconds="2h"))


def test_a_form_that_arrives_twice_acts_once_and_gets_one_answer(admin_client):
    job, letter = make_job(), make_letter()
    circuit = Circuit.objects.create(id=Circuit.id_of("erp", ""), policy="erp", state="open")
    for address in (
        url("job_cancel", ids=job.pk),
        url("deadletter_replay_one", letter.pk),
        url("circuit_reset", circuit.pk),
        url("pause_add"),
    ):
        data, before = (
            {"csrfmiddlewaretoken": "one page", "as_of": times.now().isoformat()},
            Action.objects.count(),
        )
        admin_client.post(address, data)
        answer = admin_client.post(address, data, follow=True)
        assert [message.level_tag for message in answer.context["messages"]] == ["success"], address
        assert Action.objects.count() == before + 1


@pytest.mark.django_db(transaction=True)
def test_a_form_that_arrives_twice_at_the_same_moment_acts_once(admin_user):
    clients, together = [Client(), Client()], threading.Barrier(2)
    for client in clients:
        client.force_login(admin_user)

    def send(client):
        together.wait()
        try:
            return client.post(url("pause_add"), {"csrfmiddlewaretoken": "one page"}).url
        finally:
            connections.close_all()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(send, clients)) == [url("pause_changelist")] * 2
    assert Pause.objects.count() == 1


def test_two_people_cannot_start_the_same_batch(admin_client):
    make_letters(3)
    pages = [admin_client.get(url("deadletter_replay", policy="erp")) for _ in range(2)]
    submit(admin_client, pages[0])
    assert "is already under way with the same filters" in text(submit(admin_client, pages[1]))
    assert ReplayBatch.objects.count() == 1


def test_an_old_policy_page_keeps_a_colleagues_overrides(admin_client, policy):
    page = admin_client.get(url("retrypolicy_change", policy.pk))
    policies.change("vendor", {"max_attempts": 7}, actor="bob")
    assert "Saved" in text(submit(admin_client, page, delay="9s"))
    refusal = text(submit(admin_client, page, max_attempts="3"))
    assert "max_attempts has since been changed by bob" in refusal
    policy.refresh_from_db()
    assert (policy.max_attempts, policy.delay.seconds) == (7, 9)


def test_reverting_a_change_does_not_undo_a_later_one_to_the_same_field(admin_client, policy):
    for attempts, actor in ((3, "ann"), (7, "bob")):
        policies.change("vendor", {"max_attempts": attempts}, actor=actor)
    page = admin_client.post(url("retrypolicy_revert", policy.pk, policy.changes.last().pk), follow=True)
    assert "cannot be reverted: max_attempts has since been changed by bob" in text(page)
    assert RetryPolicy.objects.get(name="vendor").max_attempts == 7


def test_an_old_edit_form_keeps_a_colleagues_arguments(admin_client):
    letter = make_letter()
    page = admin_client.get(url("deadletter_edit", letter.pk))
    letters.edit_arguments(letter, [8], {}, actor="bob")
    jobs.cancel(Job.objects.all())
    assert "Somebody has edited these arguments" in text(submit(admin_client, page, args="[9]", kwargs="{}"))
    assert payloads.arguments_of(Job.objects.get()) == ([8], {})


def test_postponing_spares_jobs_that_would_end_and_counts_only_those_that_moved(admin_client, policy):
    make_job(expires_at=times.now(5000))
    make_job(policy="vendor", started_at=times.now(-60))
    make_job(due_at=times.now(90_000))
    moved = {make_job(expires_at=times.now(90_000)).pk, make_job(policy="vendor").pk}
    shown = text(confirm(admin_client, url("job_postpone"), seconds="3h"))
    assert (
        "Postponed 2 jobs. 1 job is already due later. 2 jobs are not postponed, because they would expire"
        in shown
    )
    assert touched() == moved
    assert "Postponed" not in text(confirm(admin_client, url("job_postpone"), seconds="1m"))


@pytest.mark.parametrize(("until", "warning"), [("1m", None), ("90m", "1 job will"), ("", "2 jobs will")])
def test_a_pause_warns_of_the_jobs_that_would_not_outlive_it(admin_client, policy, until, warning):
    make_job(policy="vendor", started_at=times.now(-60))
    make_job(policy="vendor", expires_at=times.now(3000))
    make_job(expires_at=times.now(30))
    shown = text(admin_client.post(url("pause_add"), {"policy": "vendor", "until": until}, follow=True))
    assert f"{warning} expire or pass" in shown if warning else "expire or pass" not in shown
    assert ("No end time" in shown) == (not until)


@pytest.mark.parametrize(
    ("scope", "hint"),
    [
        ({"policy": "Erp"}, "erp"),
        ({"partition": "Acme"}, "acme"),
        ({"task_name": "shop.send_orders"}, "shop.send_order"),
    ],
    ids=str,
)
def test_a_pause_that_would_hold_nothing_is_made_only_on_insisting(admin_client, scope, hint):
    make_job(partition="acme")
    page = admin_client.post(url("pause_add"), scope, follow=True)
    assert f"would hold nothing. Did you mean “{hint}”?" in text(page)
    assert "Pause it all the same" in text(page)
    assert not Pause.objects.exists()
    admin_client.post(url("pause_add"), scope | {"force": "on"})
    admin_client.post(url("pause_add"), dict.fromkeys(scope, hint))
    assert Pause.objects.count() == 2


def test_confirmations_and_actions_name_the_task_key_and_error(admin_client):
    letter, job = make_letter(key="order-7", error_message="no price"), make_job(key="order-8")
    make_attempt(job, error_type="OSError", error_message="no route")
    cause = "shop.send_order · KeyError · shop.tasks.price"
    assert "order-8 OSError no route" in text(admin_client.get(url("job_cancel", ids=job.pk)))
    assert "order-7 KeyError no price" in text(admin_client.get(url("deadletter_discard", ids=letter.pk)))
    page = admin_client.get(url("deadletter_replay", kind=letter.kind))
    others = [admin_client.get(url("deadletter_changelist", kind=letter.kind)), submit(admin_client, page)]
    DeadLetter.objects.all().replay()
    actions = admin_client.get(url("action_changelist"))
    for shown in map(text, (page, *others, actions)):
        assert cause in shown
        assert letter.kind not in shown
    assert "shop.send_orderorder-7 · KeyError" in text(actions)


def test_cancelling_a_replay_says_that_its_letter_opens_again(admin_client):
    letter = make_letter()
    DeadLetter.objects.all().replay()
    shown = text(admin_client.get(url("job_cancel", ids=letter.job_id)))
    assert "its dead letter opens again" in shown
    assert "no dead letter" not in shown
