"""Real clients fail inside a real worker, which retries an outage and nothing else.

tests/classify has the rules' other cases, without a worker.
"""

import json
from functools import partial
from importlib.util import find_spec

import pytest

from tests.classify.support import HangsUp, answering, exception_event, greeting, refusing, s3_error, serving
from tests.worker import classified_tasks as tasks
from tests.worker.faults import job_of

LIBRARIES = "boto3 elasticsearch google kafka openai paramiko pymongo slack_sdk tornado twilio"
pytestmark = pytest.mark.skipif(
    not all(map(find_spec, LIBRARIES.split())), reason="It needs the test-clients extra."
)


@pytest.fixture(scope="module", autouse=True)
def worker(open_shared_stack):
    loopback_only = {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*", "NO_PROXY": "*"}
    return open_shared_stack(tasks).start_worker(concurrency=1, env=loopback_only)


def outcome(client, *args):
    """The number of attempts, the letter's reason, and why the first attempt ended as it did."""
    job = job_of(tasks.calls.delay(client, *args), "dead")
    return job.attempts.count(), job.letter.reason, job.attempts.first().why


def against(server, client):
    with server as port:
        return outcome(client, port)


def assert_retried(found, why):
    assert found[:2] == (2, "exhausted")
    assert why in found[2]


@pytest.mark.parametrize("client", ["slack", "twilio", "elasticsearch", "pycurl"])
def test_429_and_503_are_retried_and_404_is_not(client):
    for status in (429, 503):
        assert_retried(
            against(answering(status, body='{"ok": false}'), client), f"HTTP {status} is transient"
        )
    assert against(answering(404, body='{"ok": false}'), client)[:2] == (1, "permanent")


@pytest.mark.parametrize("client", ["pymongo", "paramiko", "kafka", "ftplib", "pycurl", "tornado"])
def test_a_refused_or_dropped_connection_is_retried(client):
    # An FTP client waits for the server to speak first.
    for server in (refusing(), greeting(b"") if client == "ftplib" else serving(HangsUp)):
        # kafka-python has one class for an unreachable broker and for an unanswered send.
        assert against(server, client)[:2] == (2, "timeout" if client == "kafka" else "exhausted")


def test_an_outage_that_is_wrapped_without_from_is_retried_but_a_bug_in_a_handler_is_not():
    assert_retried(against(refusing(), "wraps without from"), "ConnectionRefusedError is transient")
    assert against(refusing(), "bug in a handler")[:2] == (1, "unknown_error")


def with_json(status, body, headers=None):
    return partial(answering, status, headers, json.dumps(body))


CANCELLED = {
    "__type": "TransactionCanceledException",
    "CancellationReasons": [{"Code": "TransactionConflict"}],
}
LIMIT_EVENT = f"data: {json.dumps({'error': {'type': 'tokens', 'code': 'rate_limit_exceeded'}})}\n\n"
BY_VENDOR = [
    ("ftplib", partial(greeting, b"421 too many users\r\n"), "An FTP 4xx reply"),
    ("upload_file", partial(s3_error, 503, "SlowDown"), "SlowDown"),
    ("download_file", partial(answering, 200, {"Content-Length": "99", "ETag": '"1"'}), "is transient"),
    ("put_object", partial(s3_error, 409, "ConditionalRequestConflict"), "ConditionalRequestConflict"),
    ("botocore", with_json(409, {"__type": "ReplicatedWriteConflictException"}), "ReplicatedWriteConflict"),
    ("transact_write_items", with_json(400, CANCELLED), "TransactionConflict"),
    ("bedrock stream", partial(answering, 200, body=exception_event("throttlingException")), "throttling"),
    (
        "openai stream",
        partial(answering, 200, {"Content-Type": "text/event-stream"}, LIMIT_EVENT),
        "rate_limit",
    ),
    ("google-auth", with_json(400, {"error": "temporarily_unavailable"}), "RefreshError with retryable"),
    ("requests", with_json(409, {}, {"Retry-After": "0"}), "HTTP 409 with a time to retry"),
]


@pytest.mark.parametrize(("client", "server", "why"), BY_VENDOR, ids=[case[0] for case in BY_VENDOR])
def test_what_its_vendor_calls_retryable_is_retried(client, server, why):
    assert_retried(against(server(), client), why)


@pytest.mark.parametrize("state", ["53100", "53200"])
def test_postgresql_out_of_disk_or_memory_is_retried(state):
    assert_retried(outcome("postgres", state), f"SQLSTATE {state}")


@pytest.mark.parametrize("number", [1226, 1836])
def test_a_resource_limit_or_read_only_mode_is_retried_by_its_error_number(mariadb, number):
    assert_retried(outcome("mysql", mariadb.create_database(), number), f"MySQL error {number}")


@pytest.mark.parametrize("reply", ["NOREPLICAS", "BUSY"])
def test_a_busy_redis_is_retried_inside_a_pipeline(redis, reply):
    assert_retried(outcome("redis pipeline", redis.port, reply), "built-in redis rule")
