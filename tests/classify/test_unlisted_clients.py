"""Real clients that no rule names, so only the general rules can judge them."""

import socketserver

import pytest

from tests.classify import clients
from tests.classify.support import (
    LONG,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    answering,
    judged,
    serving,
)


def call(client, server):
    with server as port:
        return judged(clients.UNLISTED[client], f"http://127.0.0.1:{port}", LONG)


@pytest.mark.parametrize("client", clients.UNLISTED)
@pytest.mark.parametrize(("status", "verdict"), [(429, TRANSIENT), (503, TRANSIENT), (404, PERMANENT)])
def test_the_status_decides(client, status, verdict):
    finding = call(client, answering(status, body='{"ok": false}'))
    assert finding.why == f"HTTP {status} is {verdict.value} (built-in general rule)"


@pytest.mark.parametrize("client", ["slack", "elasticsearch", "xmlrpc"])
def test_retry_after_is_read(client):
    assert call(client, answering(429, {"Retry-After": "40"}, '{"ok": false}')).retry_after == 40


def test_an_error_in_a_successful_response_is_unknown():
    assert call("slack", answering(200, body='{"ok": false, "error": "channel_not_found"}')).verdict is None


# kafka-python raises the same timeout class whether it failed to connect or a send got no answer.
@pytest.mark.parametrize(
    ("client", "verdict"),
    [(clients.with_pymongo, TRANSIENT), (clients.with_paramiko, TRANSIENT), (clients.with_kafka, TIMEOUT)],
)
def test_a_connection_that_is_dropped_at_once_is_retried(client, verdict):
    """tests/worker/test_classifying.py has one that is refused, and one that is dropped after a request."""
    with serving(socketserver.BaseRequestHandler) as port:
        assert judged(client, port).verdict is verdict
