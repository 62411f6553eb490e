"""Planted secrets and a missing key, on a real worker with PostgreSQL, events and mail over SMTP."""

import json
import random
import threading
import time

import django
import pytest
from django.core.management import CommandError

from celery_resilient.core import encryption
from django_celery_resilient import health
from django_celery_resilient.models import DeadLetter, Job
from tests.secrets import support, tasks
from tests.secrets.support import NEW_KEY, OLD_KEY, PLACES, STEP_VALUES, command, found_in, planted
from tests.support.smtp import MailServer
from tests.support.stack import eventually

KEYS = "CELERY_RESILIENT_ENCRYPTION_KEYS"


@pytest.fixture(scope="module")
def mailbox():
    with MailServer() as server:
        yield server


@pytest.fixture(scope="module")
def stack(open_shared_stack, mailbox):
    admins = ["ops@example.com"] if django.VERSION >= (6,) else [("Ops", "ops@example.com")]
    settings = {"ADMINS": admins, KEYS: [NEW_KEY, OLD_KEY], **mailbox.settings}
    return open_shared_stack(tasks, django=settings, celery={"task_send_sent_event": True})


@pytest.fixture(scope="module")
def worker(stack):
    """It has only the old key, with which the test's own process does not encrypt."""
    return stack.start_worker("--task-events", env=stack.environment_with(**{KEYS: [OLD_KEY]}))


@pytest.fixture
def events(stack, worker):
    received = []
    with stack.app.connection_for_read() as connection:
        receiver = stack.app.events.Receiver(connection, handlers={"*": received.append})
        thread = threading.Thread(target=receiver.capture, daemon=True)
        thread.start()
        eventually(lambda: received)
        yield received
        receiver.should_stop = True
        thread.join()


def test_no_planted_secret_is_in_any_page_log_mail_event_or_row(worker, events, mailbox, settings):
    setattr(settings, KEYS, [OLD_KEY])
    draw, leaks = random.Random(15), list(tasks.LEAKS)
    cases = [*((place, draw.choice(leaks)) for place in [*PLACES, *STEP_VALUES])]
    cases += [(draw.choice([*PLACES, *STEP_VALUES]), leak) for leak in leaks]
    sent = {
        support.send(place, leak, draw.choice(list(tasks.QUOTES)), planted(seed)).id
        for seed, (place, leak) in enumerate(cases)
    }
    sent.add(tasks.tracked.delay(planted("tracked")).id)

    ends = ("task-succeeded", "task-failed")
    eventually(lambda: sent <= {event["uuid"] for event in events if event["type"] in ends}, timeout=90)
    eventually(lambda: not Job.objects.exclude(state__in=["succeeded", "dead"]).exists())
    eventually(lambda: any("Error: " in mail.body for mail in mailbox.received))
    seen = {
        "pages": [*support.job_pages(), *support.linked_pages(30)],
        "log": [worker.log],
        "mails": [mail.subject + mail.body for mail in mailbox.received],
        "events": list(map(json.dumps, events)),
        "rows": list(support.dump()),
    }
    assert {where: found_in(texts) for where, texts in seen.items()} == {where: [] for where in seen}

    # The secrets did reach the errors, and `found_in` knows them when they are shown.
    assert "raised unexpected" in worker.log
    row = DeadLetter.objects.filter(error_type__endswith="IntegrityError").first()
    assert "Failing row contains" in command("show", row.pk, "--reveal")
    assert found_in([support.page(support.staff(payload=True), "deadletter_payload", row.pk)])
    DeadLetter.objects.all().discard()


def test_a_worker_that_lacks_a_key_leaves_those_jobs_alone_and_health_names_it(worker, settings):
    unreadable = [tasks.echoes.delay(number).id for number in range(30)]
    new_key = encryption.key_ids()[0]
    setattr(settings, KEYS, [OLD_KEY, NEW_KEY])
    readable = tasks.echoes.delay("behind them").id
    eventually(lambda: Job.objects.get(task_id=readable).result == "behind them")

    waiting = Job.objects.filter(task_id__in=unreadable, state="queued", recorded_attempts=0)
    eventually(lambda: waiting.filter(needs_keys=new_key).count() == 30)
    last_writes = set(waiting.values_list("pk", "updated_at"))
    time.sleep(1.2)  # Two of its polls.
    assert set(waiting.values_list("pk", "updated_at")) == last_writes
    assert worker.log.count(f"lacks encryption key {new_key}") == 1
    with pytest.raises(CommandError, match=r"Unhealthy: .*missing_keys"):
        command("health")
    assert f"{worker.name} lacks key {new_key}, for 30 waiting" in missing_keys().summary

    command("rotate-keys")
    eventually(lambda: Job.objects.filter(task_id__in=unreadable, state="succeeded").count() == 30)
    assert missing_keys().ok


def missing_keys():
    return next(each for each in health.examine(health.Limits()) if each.check == "missing_keys")
