import threading

import django
import pytest

from django_celery_resilient import maintenance, times
from django_celery_resilient.mail import sender
from django_celery_resilient.models import Circuit, Worker
from tests.commands import shop
from tests.support.smtp import MailServer

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def server(settings):
    with MailServer() as running:
        for name, value in running.settings.items():
            setattr(settings, name, value)
        yield running


@pytest.fixture
def after(now, settings, server):
    """Let time pass, do what two workers would, and return the mails that they sent."""
    settings.ADMINS = ["ops@example.com"] if django.VERSION >= (6,) else [("Ops", "ops@example.com")]
    settings.ALLOWED_HOSTS = ["localhost", ".shop.example"]
    Worker.objects.create(id="w", slots=1, started_at=times.now(), seen_at=times.now(), lease_ends=0)

    def passing(seconds):
        now.time += seconds
        server.received.clear()
        for duty in ("mail", "queue mail"):
            if maintenance.agenda().duties.get(duty, float("inf")) <= now.time:
                maintenance.perform(duty)
                maintenance.perform(duty)
            [thread.join() for thread in threading.enumerate() if thread.name == "resilient-mail"]
        return list(server.received)

    return passing


def test_each_kind_of_letter_brings_one_mail_a_day_with_a_link_and_no_arguments(after):
    shop.letters(3, error_message="ERP said no", arguments="('ann@example.com',)")
    [mail] = after(1)
    assert mail.subject.endswith("Dead letter: shop.send (OSError)")
    assert mail.to == ["ops@example.com"]
    assert "ERP said no" in mail.body
    assert "Letters so far: 3" in mail.body
    assert "ann@" not in mail.body
    assert "https://shop.example/admin/django_celery_resilient/deadletter/?kind=k1" in mail.body

    shop.letter()
    shop.letter(kind="k2", error_type="KeyError")
    assert ["KeyError" in each.subject for each in after(10)] == [True]
    assert after(100) == after(86400) == []
    assert "mail" not in maintenance.agenda().duties
    shop.letter()
    assert len(after(10)) == 1


def test_a_flood_of_breakers_ends_in_one_summary_each_quarter_of_an_hour(after):
    Circuit.objects.bulk_create(
        Circuit(id=str(number), policy="erp", partition=f"t\n{number}", state="open")
        for number in range(1200)
    )
    *singles, summary = after(1)
    assert len(singles) == sender.MAILS_AN_HOUR
    assert "Breaker open: erp (t " in singles[0].subject
    assert summary.subject.endswith("Breakers opened: 1,190")

    shop.letter()
    assert after(800) == []
    assert ["shop.send" in mail.body for mail in after(100)] == [True]


def test_a_queue_with_due_jobs_and_no_worker_brings_one_mail_a_day(after):
    shop.jobs(2, "queued", queue="renamed", due_at=times.now())
    shop.job(queue="not due", due_at=times.now(10**6))
    assert after(1) == after(200) == []
    [mail] = after(200)
    assert mail.subject.endswith("No worker serves the queue renamed")
    assert "Due jobs: 2" in mail.body
    assert [len(after(seconds)) for seconds in (100, 86400)] == [0, 1]


def test_a_mail_that_fails_is_sent_later(after, server, caplog):
    shop.letter()
    server.refusing = True
    assert after(1) == []
    server.refusing = False
    assert "will be tried again" in caplog.text
    assert [len(after(seconds)) for seconds in (100, 200, 100)] == [0, 1, 0]


def test_a_project_without_the_admin_gets_a_command_in_place_of_a_link(after, settings):
    del settings.ROOT_URLCONF
    shop.letter()
    assert "manage.py resilient list --kind k1" in after(1)[0].body


@pytest.mark.parametrize(("name", "value"), [("ADMINS", []), ("CELERY_RESILIENT_MAIL", False)])
def test_without_mail_the_workers_have_no_such_duty(after, settings, name, value):
    setattr(settings, name, value)
    shop.letter()
    assert "mail" not in maintenance.agenda().duties
