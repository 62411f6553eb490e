"""What unmodified Flower shows, read from its API. Secrets reach neither it, the ledger nor the log."""

import json
from datetime import UTC, datetime

import pytest
import requests
from celery import Celery

from django_celery_resilient.models import Attempt, DeadLetter, Job
from tests.project.journal import note, read
from tests.support.servers.base import free_port
from tests.support.stack import eventually
from tests.worker import watched_tasks as tasks
from tests.worker.outcomes import job_in, letter_of, replay

SECRET = "s3cr3t-Hunter2"


@pytest.fixture(scope="module")
def stack(open_shared_stack):
    return open_shared_stack(tasks)


@pytest.fixture
def _sent_events(stack, monkeypatch):
    """Not for every test: one that comes late turns a RETRY back into PENDING, and resets the count."""
    monkeypatch.setitem(stack.app.conf, "task_send_sent_event", True)


@pytest.fixture(scope="module")
def shown(stack):
    """Wait until Flower shows a task with these fields, and return all that it shows."""
    port, env = free_port(), {"FLOWER_UNAUTHENTICATED_API": "true"}
    stack.start(
        "-m", "celery", "-A", "tests.project.app", "flower", "--address=127.0.0.1", f"--port={port}", env=env
    )
    stack.start_worker("--task-events")

    def get(path):
        return requests.get(f"http://127.0.0.1:{port}/api/{path}", timeout=10).json()

    def shown(result, /, **fields):
        def matching():
            task = get(f"task/info/{result.id}")
            assert {name: task[name] for name in fields} == fields
            return task

        return eventually(matching)

    eventually(lambda: any(get("workers?status=1").values()), timeout=60)
    return shown


def hurry(result):
    job = job_in("waiting", task_id=result.id)
    Job.objects.filter(pk=job.pk).update(due_at=datetime.now(UTC))


def test_flower_follows_a_job_through_retries_and_death_to_its_replay(shown):
    result = tasks.stumbles.delay("story")
    for retries in (0, 1):
        task = shown(result, state="RETRY", retries=retries, name=tasks.stumbles.name)
        assert f"attempt {retries + 1} of 3" in task["exception"]
        assert "is transient" in task["exception"]
        assert "the line is down" in task["traceback"]
        hurry(result)
    assert "ConnectionError('the line is down')" in shown(result, state="FAILURE", retries=2)["exception"]

    replay(letter_of(result))
    eventually(lambda: "attempt 1 of 3" in shown(result, state="RETRY", retries=0)["exception"])
    note("story is mended")
    hurry(result)
    shown(result, state="SUCCESS", retries=1, result="'through'")


def test_retries_with_no_wait_are_counted_too(shown):
    shown(tasks.stumbles_at_once.delay("recovers", 2), state="SUCCESS", retries=2)
    waits = tasks.stumbles_at_once.delay("waits", 3)
    assert "attempt 3 of 4" in shown(waits, state="RETRY", retries=2)["exception"]


@pytest.mark.parametrize(("how", "key"), [("sleeps", "cool-off"), ("polls", "verified"), ("fails", "charge")])
def test_flower_says_why_a_step_waits_and_until_when(shown, how, key):
    result = tasks.in_steps.delay(how)
    why = shown(result, state="RETRY")["exception"]
    assert key in why
    assert f"{job_in('waiting', task_id=result.id).due_at:%Y-%m-%d %H:%M}" in why.replace("T", " ")


def test_a_parked_job_shows_its_eta_and_then_its_revocation(shown):
    result = tasks.stumbles.apply_async(["parked"], countdown=3600)
    assert shown(result, state="RECEIVED")["eta"]
    job_in("waiting", task_id=result.id)
    result.revoke()
    shown(result, state="REVOKED")


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "options"),
    [
        ("positional", [SECRET], {}, {}),
        ("parked", [SECRET], {}, {"countdown": 0.3}),
        ("sensitive", [], {"iban": SECRET}, {}),
        ("nested", [], {"options": {"headers": {"X-Api-Key": SECRET}}}, {}),
        ("userinfo", [None, f"https://me:{SECRET}@erp.test/orders"], {}, {}),
        ("query", [None, f"https://erp.test/orders?token={SECRET}"], {}, {}),
        ("long", [SECRET, "word " * 1000], {}, {}),
        (
            "long argsrepr",
            ["other", ["x" * 300, SECRET]],
            {},
            {"argsrepr": repr(["long argsrepr secret", "other", ["x" * 300]])},
        ),
        ("argsrepr", [None, SECRET], {}, {"argsrepr": "('argsrepr', <hidden>)"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("_sent_events")
def test_a_secret_is_shown_nowhere_and_a_replay_still_sends_it(stack, shown, name, args, kwargs, options):
    name = f"{name} secret"
    result = tasks.signs_in.apply_async([name, *args], kwargs, **options)
    letter = letter_of(result)
    seen = [shown(result, state="FAILURE")]
    eventually(lambda: shown(result)["sent"])
    for rows in (
        Job.objects.filter(pk=letter.job_id),
        DeadLetter.objects.filter(pk=letter.pk),
        Attempt.objects,
    ):
        seen += [value for row in rows.values_list() for value in row if isinstance(value, str)]
    replay(letter)
    seen.append(shown(result, state="SUCCESS"))
    seen.append(stack.processes[1].log)

    assert [text for text in map(json.dumps, seen) if SECRET in text] == []
    assert "refused: " in letter.error_payload
    assert [SECRET in str(run.given) for run in read(name)] == [True] * 3


def test_a_producer_that_does_not_mask_has_its_secret_masked_by_the_worker(stack, shown):
    with Celery(broker=stack.app.conf.broker_url, set_as_current=False) as plain:
        result = plain.send_task(tasks.signs_in.name, ["by name", SECRET], {"iban": "DE02120300000000202051"})
    task = shown(result, state="FAILURE")
    assert (task["args"], task["kwargs"]) == ("('by name', '********')", "{'iban': '********'}")
