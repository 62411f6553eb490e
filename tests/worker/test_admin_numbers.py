"""The admin's counts, batches and pauses, with a real worker on each database server."""

import pytest
from django.contrib.auth.models import User
from django.test import Client

from django_celery_resilient.models import DeadLetter, Job, Pause, ReplayBatch
from tests.admin.support import confirm, links, text, url
from tests.project.journal import note
from tests.support.stack import Stack, eventually
from tests.worker import counted_tasks as tasks


@pytest.fixture(scope="module", params=["postgres", "mariadb"])
def olga(request, tmp_path_factory, django_db_blocker, redis):
    database = request.getfixturevalue(request.param).create_database()
    folder = tmp_path_factory.mktemp("stack")
    with (
        django_db_blocker.unblock(),
        Stack(folder, broker=redis.fresh_url(), database=database, modules=[tasks]) as stack,
    ):
        stack.start_worker(concurrency=1)
        client = Client()
        client.force_login(User.objects.create_superuser("olga"))
        yield client


def ends(task, state):
    sent = task.delay()
    return eventually(lambda: Job.objects.get(task_id=sent.id, state=state))


def test_failed_attempts_and_the_overviews_lists_mean_what_they_say(olga):
    flaky, in_step, polling = (
        ends(tasks.flaky, "succeeded"),
        ends(tasks.dies_in_a_step, "dead"),
        ends(tasks.polls, "dead"),
    )
    tasks.flaky.apply_async(countdown=1, expires=0.5)
    expired = eventually(lambda: Job.objects.get(task_name=tasks.flaky.name, state__in=("dead", "cancelled")))
    rows = olga.get(url("job_changelist")).context["listing"].rows
    assert {job: job.failed_attempts for job in rows} == {flaky: 2, in_step: 3, polling: 0, expired: 0}
    assert "charge run Failed 3" in text(olga.get(url("job_change", in_step.pk)))
    assert "parcel poll Failed 0" in text(olga.get(url("job_change", polling.pk)))

    found = {label: address for address, label in links(olga.get(url("overview_changelist")))}
    assert not [label for label in found if label.startswith(("Retries", "Timeouts", "Deaths"))]
    assert set(olga.get(found["had an error"]).context["listing"].rows) == {flaky, in_step}


def test_a_batch_shows_what_became_of_its_letters_and_goes_on_after_a_fix(olga):
    letters = DeadLetter.objects.filter(task_name=tasks.price.name)
    for numbers in (range(8), range(8, 40)):
        for number in numbers:
            tasks.price.delay(number)
        eventually(lambda numbers=numbers: letters.count() == numbers.stop)

    def outcomes_once(status):
        """The numbers on the batch's page, each checked against the list that it opens."""
        batch = eventually(lambda: ReplayBatch.objects.get(status=status))
        eventually(lambda: not letters.filter(status="replaying").exists())
        page = olga.get(url("replaybatch_change", batch.pk))
        found = {address: int(label.split()[-1]) for address, label in links(page) if "batch=" in address}
        assert {address: olga.get(address).context["total"].value for address in found} == found
        return batch, list(found.values()), text(page)

    for number in range(8):
        note(f"price {number} is fixed")
    confirm(olga, url("deadletter_replay", task=tasks.price.name, since="1h", until="now"))
    batch, (resolved, died_again, under_way), shown = outcomes_once("halted")
    assert (resolved, resolved + died_again, under_way) == (8, batch.done, 0)
    assert batch.done < 40
    assert "These causes are not fixed" in shown

    for number in range(8, 40):
        note(f"price {number} is fixed")
    olga.post(url("replaybatch_continue", batch.pk))
    _, numbers, shown = outcomes_once("done")
    assert numbers == [40 - died_again, died_again, 0]
    assert "Done, with failures" in shown


def test_a_pause_takes_only_a_partition_that_workers_would_match_and_counts_its_jobs(olga):
    sent = tasks.sync.delay("acme")
    eventually(lambda: Job.objects.get(task_id=sent.id, state="succeeded"))
    assert "Did you mean “acme”?" in text(olga.post(url("pause_add"), {"partition": "ACME"}))
    olga.post(url("pause_add"), {"partition": "acme"})
    jobs = Job.objects.filter(partition="acme")
    eventually(lambda: tasks.sync.delay("acme") and jobs.filter(state="held").exists())

    def page_agrees():
        [(_, shown)] = olga.get(url("pause_changelist")).context["pauses"]
        return shown.value == jobs.filter(state="held").count() > 0

    eventually(page_agrees)
    olga.post(url("pause_resume", Pause.objects.get().pk))
    eventually(lambda: not jobs.exclude(state="succeeded").exists())
