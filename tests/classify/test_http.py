import json
import ssl

import pytest

from celery_resilient.classify import classify
from tests.classify import clients
from tests.classify.support import (
    LONG,
    NOW,
    PERMANENT,
    SHORT,
    TIMEOUT,
    TRANSIENT,
    HangsUp,
    Silent,
    answering,
    judged,
    never_accepting,
    raised,
    refusing,
    serving,
)

every_client = pytest.mark.parametrize("client", clients.ALL)


def call(client, server, timeout=LONG, scheme="http"):
    with server as port:
        return judged(clients.ALL[client], f"{scheme}://127.0.0.1:{port}", timeout)


@every_client
@pytest.mark.parametrize(("status", "verdict"), [(503, TRANSIENT), (429, TRANSIENT), (404, PERMANENT)])
def test_the_status_decides_and_is_named(client, status, verdict):
    finding = call(client, answering(status, body='{"error": {"message": "hunter2"}}'))
    assert finding.why.startswith(f"HTTP {status} is {verdict.value} (built-in ")
    assert finding.verdict is verdict
    assert "hunter2" not in finding.why


@pytest.mark.parametrize(
    "status", [400, 401, 403, 408, 409, 422, 425, 500, 501, 502, 504, 520, 524, 525, 529]
)
def test_only_the_listed_statuses_are_transient(status):
    expected = TRANSIENT if status in (408, 425, 500, 502, 504, 520, 524, 529) else PERMANENT
    assert call("requests", answering(status)).verdict is expected


@every_client
def test_a_refused_connection_is_transient(client):
    assert call(client, refusing()).verdict is TRANSIENT


@every_client
def test_a_connect_timeout_is_transient(client):
    assert call(client, never_accepting(), timeout=0.1).verdict is TRANSIENT


@every_client
def test_a_call_that_is_never_answered_is_a_timeout(client):
    assert call(client, serving(Silent), SHORT).verdict is TIMEOUT


@every_client
def test_a_server_that_hangs_up_is_transient(client):
    assert call(client, serving(HangsUp)).verdict is TRANSIENT


@every_client
def test_a_failed_certificate_is_permanent(client):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pytest.importorskip("trustme").CA().issue_cert("127.0.0.1").configure_cert(context)
    assert call(client, serving(Silent, context), scheme="https").verdict is PERMANENT


@pytest.mark.parametrize("client", clients.GENERAL)
def test_a_handshake_that_is_cut_off_is_transient(client):
    assert call(client, serving(HangsUp), scheme="https").verdict is TRANSIENT


@pytest.mark.parametrize("client", clients.GENERAL)
def test_a_body_that_is_cut_off_is_transient(client):
    assert call(client, answering(200, {"Content-Length": "99"})).verdict is TRANSIENT


@pytest.mark.parametrize("client", clients.GENERAL)
def test_an_unknown_scheme_is_the_callers_bug(client):
    expected = None if client == "tornado" else PERMANENT  # It raises a plain ValueError.
    assert call(client, refusing(), scheme="htp").verdict is expected


@pytest.mark.parametrize("client", [name for name in clients.ALL if name not in ("urllib3", "pycurl")])
def test_retry_after_is_read_from_every_library_that_keeps_the_response(client):
    assert call(client, answering(429, {"Retry-After": "40"}, '{"error": {}}')).retry_after == 40


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "Fri, 15 Jan 2027 08:01:00 GMT"}, 60),
        ({"Retry-After": "Friday, 15-Jan-27 08:01:00 GMT"}, 60),
        ({"Retry-After": "Fri Jan 15 08:01:00 2027"}, 60),
        ({"Retry-After": "Fri, 15 Jan 2027 07:00:00 GMT"}, 0),
        ({"Retry-After": "2", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "2", "retry-after-ms": "soon"}, 2),
        ({"x-amz-retry-after": "250"}, 0.25),
        ({"x-ratelimit-reset": "1800000090"}, 90),
        ({"x-ratelimit-reset": "90"}, None),
        ({"Retry-After": "9" * 400}, 86400),
        *(({"Retry-After": junk}, None) for junk in ("", "soon", "-1", "nan", "inf", "99 Jan 2027 08:00:00")),
    ],
)
def test_every_form_of_retry_after_is_understood(headers, wait):
    finding = call("requests", answering(429, headers))
    assert (finding.verdict, finding.retry_after) == (TRANSIENT, wait)


@pytest.mark.parametrize(("remaining", "expected"), [("0", (TRANSIENT, 90)), ("7", (PERMANENT, None))])
def test_githubs_403_is_transient_only_when_the_limit_is_spent(remaining, expected):
    headers = {"x-ratelimit-remaining": remaining, "x-ratelimit-reset": "1800000090"}
    finding = call("requests", answering(403, headers))
    assert (finding.verdict, finding.retry_after) == expected


def test_retry_after_is_kept_when_the_policy_gives_the_verdict():
    with answering(404, {"Retry-After": "7"}) as port:
        error = raised(clients.with_requests, f"http://127.0.0.1:{port}", LONG)
    assert classify(error, now=NOW).verdict is PERMANENT
    assert classify(error, now=NOW, retry_on=["requests.HTTPError"]).retry_after == 7


def test_an_error_that_the_caller_was_handling_does_not_colour_the_next():
    def fall_back(first, second):
        try:
            clients.with_requests(f"http://127.0.0.1:{first}", LONG)
        except OSError:
            clients.with_httpx(f"http://127.0.0.1:{second}", LONG)

    with answering(404) as first, serving(HangsUp) as second:
        assert judged(fall_back, first, second).verdict is TRANSIENT


@pytest.mark.parametrize(
    ("client", "status", "headers", "body", "verdict"),
    [
        ("botocore", 400, {}, {"__type": "ThrottlingException"}, TRANSIENT),
        ("botocore", 400, {}, {"__type": "ProvisionedThroughputExceededException"}, TRANSIENT),
        ("botocore", 400, {}, {"__type": "ResourceNotFoundException"}, PERMANENT),
        ("botocore", 409, {}, {"__type": "ReplicatedWriteConflictException"}, TRANSIENT),
        ("requests", 409, {"Retry-After": "0"}, {}, TRANSIENT),
        ("stripe", 409, {}, {"error": {}}, TRANSIENT),
        ("stripe", 402, {}, {"error": {"type": "card_error"}}, PERMANENT),
        ("stripe", 400, {}, {"error": {"code": "rate_limit"}}, TRANSIENT),
        ("stripe", 500, {"Stripe-Should-Retry": "false"}, {"error": {}}, PERMANENT),
        ("stripe", 400, {"Stripe-Should-Retry": "true"}, {"error": {}}, TRANSIENT),
        ("openai", 409, {}, {}, TRANSIENT),
        ("openai", 429, {}, {"error": {"code": "insufficient_quota"}}, PERMANENT),
        ("anthropic", 529, {}, {"error": {"type": "overloaded_error"}}, TRANSIENT),
        ("anthropic", 500, {"x-should-retry": "false"}, {}, PERMANENT),
        ("google", 409, {}, {"error": {"status": "ABORTED"}}, TRANSIENT),
        ("google", 409, {}, {"error": {"status": "ALREADY_EXISTS"}}, PERMANENT),
        ("google", 403, {}, {"error": {"errors": [{"reason": "rateLimitExceeded"}]}}, TRANSIENT),
    ],
)
def test_a_vendors_hint_or_code_outranks_the_status(client, status, headers, body, verdict):
    assert call(client, answering(status, headers, json.dumps(body))).verdict is verdict


@pytest.mark.parametrize(("client", "kind"), [("anthropic", "overloaded_error"), ("openai", "server_error")])
def test_an_overload_in_mid_stream_is_transient(client, kind):
    event = f"event: error\ndata: {json.dumps({'error': {'type': kind}})}\n\n"
    with answering(200, {"Content-Type": "text/event-stream"}, event) as port:
        finding = judged(clients.ALL[client], f"http://127.0.0.1:{port}", LONG, stream=True)
    assert finding.why.startswith(f"{kind} is transient")


@pytest.mark.parametrize(("code", "verdict"), [("rate_limit_exceeded", TRANSIENT), ("invalid_prompt", None)])
def test_openais_code_decides_in_mid_stream(code, verdict):
    event = f"data: {json.dumps({'error': {'type': 'tokens', 'code': code}})}\n\n"
    with answering(200, {"Content-Type": "text/event-stream"}, event) as port:
        assert judged(clients.with_openai, f"http://127.0.0.1:{port}", LONG, stream=True).verdict is verdict


@pytest.mark.parametrize(
    ("status", "code", "verdict"), [(400, "temporarily_unavailable", TRANSIENT), (400, "invalid_grant", None)]
)
def test_google_auth_says_whether_a_refresh_can_be_retried(status, code, verdict):
    with answering(status, body=json.dumps({"error": code})) as port:
        assert judged(clients.with_google_auth, f"http://127.0.0.1:{port}", LONG).verdict is verdict
