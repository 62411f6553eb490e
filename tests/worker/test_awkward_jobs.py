"""Awkward jobs never block a queue and never vanish. With one process, a stuck job would show."""

import json
from uuid import uuid4

import pytest
from django.db import connection

from celery_resilient.core.message import Message
from django_celery_resilient.models import DeadLetter, Job
from tests.project.journal import read
from tests.support.stack import eventually
from tests.worker import awkward_tasks as tasks
from tests.worker.outcomes import job_in, letter_of, replay, value_of

MB = 1_000_000


@pytest.fixture(scope="module", params=["redis-postgres", "rabbitmq-mariadb"])
def stack(request, open_shared_stack):
    broker, database = map(request.getfixturevalue, request.param.split("-"))
    stack = open_shared_stack(
        tasks,
        broker=broker.fresh_url(),
        database=database.create_database(),
        backend="django-db",
        celery={"accept_content": ["json", "pickle"]},
    )
    stack.start_worker("-Q", "celery,other", concurrency=1)
    yield stack
    stack.kill_all()


@pytest.fixture(autouse=True)
def _the_queue_still_moves(stack):
    yield
    assert value_of(tasks.healthy.delay(str(uuid4()))) == 1


def publish(stack, body, headers, content_type="application/json"):
    with stack.app.producer_or_acquire() as producer:
        producer.publish(
            body, routing_key="celery", headers=headers, content_type=content_type, content_encoding="utf-8"
        )


def test_an_unregistered_task_is_a_letter_and_celery_reports_it_as_ever(stack):
    result = stack.app.send_task("gone.since.the.deploy", [1])
    letter = letter_of(result)
    assert (letter.reason, letter.task_name) == ("unregistered", "gone.since.the.deploy")
    assert type(value_of(result, "FAILURE")).__name__ == "NotRegistered"
    replay(letter)
    eventually(lambda: letter_of(result).attempts.count() == 2)


GOOD = '[["never"], {}, {}]'


@pytest.mark.parametrize(
    ("body", "headers", "content_type"),
    [
        ("{not json", {}, "application/json"),
        ("a: 1", {}, "application/x-yaml"),
        (GOOD, {"compression": "application/x-gzip"}, "application/json"),
        ("7", {}, "application/json"),
        ('["never", [], {}]', {}, "application/json"),
        (GOOD, {"eta": "tomorrow"}, "application/json"),
        (GOOD, {"expires": ["soon"]}, "application/json"),
        (GOOD, {"timelimit": "long"}, "application/json"),
        (GOOD, {"id": 7}, "application/json"),
        (GOOD, None, "application/json"),
        ("{not json", None, "application/json"),
    ],
    ids=["syntax", "type", "gzip", "shape", "args", "eta", "expires", "limit", "id", "no task", "nothing"],
)
def test_a_message_that_cannot_be_read_is_a_letter_that_keeps_it(stack, body, headers, content_type):
    known = set(DeadLetter.objects.values_list("pk", flat=True))
    named = {} if headers is None else {"task": tasks.healthy.name, "id": str(uuid4())} | headers
    publish(stack, body, named, content_type)
    letter = eventually(lambda: DeadLetter.objects.exclude(pk__in=known).get(job__state="dead"))
    assert (letter.reason, Message.unpack(letter.job.message).body) == ("undecodable", body.encode())
    assert not read("never")


def test_arguments_that_no_longer_fit_the_function_make_a_letter(stack):
    letter = letter_of(stack.app.send_task(tasks.healthy.name, ["old"], {"dropped": True}))
    assert (letter.reason, letter.error_type) == ("unknown_error", "TypeError")


def test_a_failing_before_start_is_an_attempt_like_any_other():
    letter = letter_of(tasks.troubled.delay("before_start", 0))
    assert (letter.reason, letter.attempts.count(), read("before_start")) == ("exhausted", 2, [])


@pytest.mark.parametrize(
    "method", ["classify", "key", "on_retry", "on_success", "on_failure", "after_return"]
)
def test_a_failing_hook_changes_no_outcome(method):
    recovers, dies = tasks.troubled.delay(f"{method} recovers", 1), tasks.troubled.delay(f"{method} dies", 2)
    job_in("succeeded", task_id=recovers.id)
    assert (letter_of(dies).error_type, value_of(recovers)) == ("ConnectionError", "done")
    assert isinstance(value_of(dies, "FAILURE"), ConnectionError)


def test_a_result_that_cannot_be_serialised_is_a_letter_that_says_the_body_completed():
    result = tasks.returns_an_object.delay("object")
    letter = letter_of(result)
    assert (letter.completed, letter.error_type, len(read("object"))) == (
        True,
        "kombu.exceptions.EncodeError",
        1,
    )
    assert "the body completed" in letter.why
    value_of(result, "FAILURE")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("nul", r"a\x00b"),
        ("surrogate", r"a\udc80b"),
        ("mute", "<str() of the error failed>"),
        ("unpicklable", "me"),
        ("huge", "x x end"),
    ],
)
def test_any_error_can_be_retried_stored_and_reported(kind, text):
    result = tasks.raises.delay(kind)
    letter = letter_of(result)
    assert (letter.reason, letter.attempts.count()) == ("exhausted", 2)
    assert letter.error_message.endswith(text)
    assert len(letter.error_message + letter.traceback) < 40_000
    value_of(result, "FAILURE")


def test_an_argument_of_ten_megabytes_is_retried_and_replayed_whole():
    text = tasks.noise(5 * MB) + "-" * 5 * MB
    letter = letter_of(tasks.weighs.delay(text, "ten", fails=2))
    replay(letter)
    job_in("succeeded", pk=letter.job_id)
    assert [run.digest for run in read("ten")] == [tasks.digest(text)] * 3
    assert len(letter.arguments) <= 2000


def test_retry_and_replay_carry_the_message_as_it_was_sent():
    options = {"queue": "other", "priority": 3, "headers": {"tenant": "acme"}, "argsrepr": "(hidden)"}
    result = tasks.inspects.apply_async(["as sent", {1j}], serializer="pickle", compression="zlib", **options)
    replay(letter_of(result))
    job_in("succeeded", task_id=result.id)
    sent = {"value": "{1j}", "tenant": "acme", "argsrepr": "(hidden)", "queue": "other", "priority": 3}
    assert [run.seen for run in read("as sent")] == [sent | {"compression": "application/x-gzip"}] * 3


@pytest.mark.parametrize("stack", ["rabbitmq-mariadb"], indirect=True)
class TestPastThePacketLimit:
    @pytest.fixture
    def size(self, stack):
        with connection.cursor() as cursor:
            cursor.execute("SELECT @@max_allowed_packet")
            return cursor.fetchone()[0] + MB

    def test_a_message_runs_untracked_and_its_failure_leaves_a_letter(self, stack, size):
        text = tasks.noise(size)
        succeeds, fails = tasks.weighs.delay(text, "past"), tasks.weighs.delay(text, "past, fails", fails=1)
        letter = letter_of(fails)
        assert (letter.error_type, letter.replayable) == ("ConnectionError", False)
        assert "too large" in letter.why
        assert [run.digest for run in read("past")] == [tasks.digest(text)]
        assert f"[{succeeds.id}] runs untracked" in stack.processes[0].log

    def test_an_unregistered_message_leaves_a_letter(self, stack, size):
        task_id = str(uuid4())
        publish(stack, json.dumps([[tasks.noise(size)], {}, {}]), {"task": "unheard.of", "id": task_id})
        assert not job_in("dead", task_id=task_id).letter.replayable

    def test_a_result_still_reaches_the_next_link(self, size):
        (tasks.returns_noise.s(size) | tasks.weighs.s("passed on")).delay()
        assert eventually(lambda: read("passed on"))[0].digest == tasks.digest(tasks.noise(size))
        eventually(lambda: Job.objects.get(task_name=tasks.returns_noise.name).state == "succeeded")

    def test_a_retry_with_such_arguments_is_refused(self, size):
        letter = letter_of(tasks.weighs.delay("small", "grows", grows_to=size))
        assert (letter.reason, "too large" in letter.error_message) == ("permanent", True)
