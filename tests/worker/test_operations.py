"""What people do in an incident, with two real workers carrying it out."""

import io
import json

import django
import pytest
from django.core.management import call_command

from celery_resilient.execution.error_text import WITHHELD
from django_celery_resilient import times
from django_celery_resilient.models import DeadLetter, Job, ReplayBatch
from django_celery_resilient.operations import batches
from tests.project import journal
from tests.support.smtp import MailServer
from tests.support.stack import eventually
from tests.worker import operations_tasks as tasks


@pytest.fixture(scope="module")
def mailbox():
    with MailServer() as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def stack(open_shared_stack, mailbox):
    settings = {
        "ADMINS": ["ops@example.com"] if django.VERSION >= (6,) else [("Ops", "ops@example.com")],
        **mailbox.settings,
        "CELERY_RESILIENT_SITE_URL": "https://shop.example",
    }
    stack = open_shared_stack(tasks, django=settings)
    stack.start_worker(concurrency=1, wait=False)
    stack.start_worker(concurrency=1)
    return stack


def resilient(*arguments):
    printed = io.StringIO()
    call_command("resilient", *map(str, arguments), "--json", stdout=printed)
    return json.loads(printed.getvalue())


def kill(name, count):
    for number in range(count):
        tasks.ship.delay(name, number, password="hunter2-hunter2")
    eventually(lambda: Job.objects.filter(key=name, state="dead").count() == count)


def have(name, status, count):
    return eventually(lambda: DeadLetter.objects.filter(key=name, status=status).count() == count)


def test_a_batch_stops_itself_until_the_cause_is_fixed_and_then_replays_everything():
    kill("batch", 40)
    early = batches.start({"key": "batch"})
    eventually(lambda: ReplayBatch.objects.get(pk=early.pk).status == "halted")
    have("batch", "open", 40)
    assert Job.objects.filter(key="batch", replays=1).count() == 5

    journal.note("batch fixed")
    started = resilient("replay", "--key", "batch", "--background", "--per-second", 50)
    have("batch", "resolved", 40)
    assert sorted(run.number for run in journal.read("batch")) == list(range(40))
    assert ReplayBatch.objects.get(pk=started["batch"]).status == "done"


def test_two_commands_and_a_batch_at_once_run_each_job_once(stack):
    kill("twice", 60)
    journal.note("twice fixed")
    people = [stack.start("-m", "django", "resilient", "replay", "--key", "twice") for _ in range(2)]
    batches.start({"key": "twice"}, per_second=5)
    assert [person.process.wait(60) for person in people] == [0, 0]
    have("twice", "resolved", 60)
    assert sorted(run.number for run in journal.read("twice")) == list(range(60))


def test_the_fleet_sends_one_mail_for_a_kind_of_letter_with_no_secret_in_it(mailbox):
    def mails():
        return [mail.subject + mail.body for mail in mailbox.received if "tasks.ship" in mail.subject]

    kill("mail", 5)
    [mail] = eventually(mails)
    assert "https://shop.example/" in mail
    assert WITHHELD in mail
    assert "hunter2" not in mail


def test_a_replay_keeps_finished_steps_and_an_edit_starts_over_under_a_new_key():
    tasks.pay.delay("steps", 0)
    letter = eventually(lambda: DeadLetter.objects.get(key="steps"))
    resilient("replay", letter.pk)
    eventually(lambda: Job.objects.get(key="steps", state="dead", replays=1))
    assert len(journal.read("steps reserved")) == 1

    resilient("edit", letter.pk, "--args", '["steps", 4]')
    have("steps", "resolved", 1)
    assert [run.share for run in journal.read("steps")] == [25]
    assert len({run.key for run in journal.read("steps reserved")}) == 2


def test_a_pause_holds_a_tasks_jobs_until_it_is_resumed():
    resilient("pause", "--task", tasks.greet.name, "--note", "maintenance")

    def one_is_held():
        tasks.greet.delay("paused")  # Those that come before the workers have heard of the pause run.
        return Job.objects.filter(state="held").exists()

    eventually(one_is_held)
    resilient("resume", "--task", tasks.greet.name)
    jobs = Job.objects.filter(task_name=tasks.greet.name)
    eventually(lambda: jobs.filter(state="succeeded").count() == jobs.count() == len(journal.read("paused")))


def test_scheduled_jobs_can_be_run_now_or_purged():
    wanted, unwanted = (tasks.greet.apply_async((name,), countdown=3600) for name in ("wanted", "unwanted"))
    eventually(lambda: len(resilient("scheduled")) == 2)
    resilient("run-now", "--task-id", wanted.id)
    eventually(lambda: journal.read("wanted"))
    assert resilient("purge", "--force")["count"] == 1
    eventually(lambda: Job.objects.get(task_id=unwanted.id, state="cancelled").message is None)
    assert not journal.read("unwanted")


def test_the_workers_prune_by_themselves():
    sent = tasks.greet.delay("pruned")
    job = Job.objects.filter(task_id=sent.id)
    eventually(lambda: job.filter(state="succeeded").update(due_at=times.now(-60)))
    eventually(lambda: not job.exists())
