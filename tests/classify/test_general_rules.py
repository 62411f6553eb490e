"""What the general rules read from an error, and what they must not take for an outage."""

import copy
import decimal
import json
import pickle
import socket
from types import SimpleNamespace

import pytest

from celery_resilient.classify import classify
from tests.classify.support import NOW, PERMANENT, TIMEOUT, TRANSIENT, judged, refusing


class VendorError(Exception):
    def __init__(self, *args, **attributes):
        super().__init__(*args)
        vars(self).update(attributes)


def verdict(error):
    return classify(error, now=NOW).verdict


WAIT = {"Retry-After": "9"}


@pytest.mark.parametrize(
    "attributes",
    [
        {"status_code": 429, "headers": WAIT},
        {"status": "429", "headers": list(WAIT.items())},
        {"code": 429, "headers": WAIT},
        {"response_code": 429, "response_headers": WAIT},
        {"response": SimpleNamespace(status=429, headers=WAIT)},
        {"meta": SimpleNamespace(status=429, headers=WAIT)},
        {"resp": {"status": "429", "retry-after": "9"}},
        {"retry_after": 9},
    ],
    ids=" ".join,
)
def test_a_status_and_a_wait_are_found_where_clients_keep_them(attributes):
    finding = classify(VendorError(**attributes), now=NOW)
    assert (finding.verdict, finding.retry_after) == (TRANSIENT, 9)


@pytest.mark.parametrize(
    "attributes",
    [{"code": 503}, {"status": "failed"}, {"status": 137}, {"retryable": False}, {"retry_after": None}],
    ids=str,
)
def test_other_attributes_say_nothing(attributes):
    assert verdict(VendorError(**attributes)) is None


def test_a_web_frameworks_default_status_is_not_a_servers_answer():
    assert verdict(type("APIException", (Exception,), {"status_code": 500})()) is None
    assert verdict(VendorError(status_code=500)) is TRANSIENT


@pytest.mark.parametrize(
    "attributes", [{"retryable": True}, {"retriable": True}, {"is_retryable": lambda: True}]
)
def test_an_error_that_calls_itself_retryable_is_transient(attributes):
    assert verdict(VendorError(**attributes)) is TRANSIENT


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("ErpConnectionError", TRANSIENT),
        ("AutoReconnect ConnectionFailure", TRANSIENT),
        ("RateLimitExceededException", TRANSIENT),
        ("ServiceUnavailable", TRANSIENT),
        ("NoBrokersAvailable", TRANSIENT),
        ("NoServersError", TRANSIENT),
        ("NoNodeError", None),
        ("ConnectTimeoutError", TRANSIENT),
        ("RequestTimedOut NetworkError", TIMEOUT),
        ("AuthenticationError ConnectionError", None),
        ("BadRequest NetworkError", None),
        ("HostKeyNotVerifiable DisconnectError", None),
        ("MessageBodyTooLargeError AMQPConnectionError", None),
        ("BoltSecurityError BoltConnectionError", None),
        ("NonRetryableError", None),
        ("InvalidTimeout", None),
        ("ConnectionDoesNotExist", None),
        ("ProductUnavailable", None),
        ("NoSeatsAvailable", None),
    ],
)
def test_the_nearest_telling_class_name_decides(names, expected):
    cls = Exception
    for name in reversed(names.split()):
        cls = type(name, (cls,), {})
    assert verdict(cls()) is expected


def test_a_librarys_own_rule_outranks_a_general_one():
    error = VendorError(status_code=503)
    error.__cause__ = TimeoutError()
    assert verdict(error) is TIMEOUT


def test_a_list_of_errors_is_judged_as_a_group():
    assert verdict(VendorError(errors={"a": ConnectionError(), "b": ConnectionError()})) is TRANSIENT
    assert verdict(VendorError(errors=[ConnectionError(), KeyError()])) is None


def while_handling_an_outage(handler):
    def task(port):
        try:
            socket.create_connection(("127.0.0.1", port))
        except OSError as error:
            handler(error)

    with refusing() as port:
        return judged(task, port).verdict


def throw(error):
    raise error


@pytest.mark.parametrize(
    "handler",
    [
        lambda error: throw(VendorError(error)),
        lambda error: throw(VendorError("failed", original=error)),
        lambda error: throw(VendorError(f"failed: {error}")),
        lambda error: throw(RuntimeError(f"failed: {error!r}")),
    ],
)
def test_an_error_that_holds_or_quotes_the_one_being_handled_wraps_it(handler):
    assert while_handling_an_outage(handler) is TRANSIENT


@pytest.mark.parametrize(
    "handler",
    [
        lambda error: error.response,
        lambda error: {}[error],
        lambda error: {}[str(error)],
        lambda error: int(str(error)),
        lambda error: json.loads(str(error)),
        lambda _: decimal.Decimal("x"),
        lambda _: pickle.loads(b""),
        lambda _: throw(VendorError("the order has no address")),
    ],
)
def test_a_bug_in_a_handler_is_not_taken_for_the_outage(handler):
    assert while_handling_an_outage(handler) is None


LIBRARY = """
from socket import create_connection

class Failed(Exception):
    pass

def call(port, on_error):
    try:
        create_connection(("127.0.0.1", port))
    except OSError:
        on_error()
        raise Failed("no luck")

def has_a_bug():
    return {}["host"]

def validate():
    raise Failed("bad input")

def throw(error):
    raise error
"""


@pytest.fixture
def library():
    names = {"__name__": "vendor.client"}
    exec(compile(LIBRARY, "/venv/site-packages/vendor/client.py", "exec"), names)
    return SimpleNamespace(**names)


def test_an_installed_library_wraps_only_with_its_own_error_in_its_own_handler(library):
    with refusing() as port:
        assert judged(library.call, port, lambda: None).verdict is TRANSIENT
        assert judged(library.call, port, library.has_a_bug).verdict is None
        assert judged(library.call, port, lambda: throw(library.Failed("a callback's"))).verdict is None
    assert while_handling_an_outage(lambda _: library.validate()) is None


def named(name, message=""):
    return type(name, (Exception,), {})(message)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (named("VaultDown"), TRANSIENT),
        (named("InternalServerError"), TRANSIENT),
        (named("MemcacheUnexpectedCloseError"), TRANSIENT),
        (named("LDAPCommunicationError"), TRANSIENT),
        (named("ShutDown"), None),
        (named("OperationalError", "HTTP driver received HTTP status 503, server response: no"), TRANSIENT),
        (named("OperationalError", "HTTP driver received HTTP status 404"), None),
        (named("HttpError", "error 429: b'{}'"), TRANSIENT),
        (named("Http503Error", "error 503: service unavailable"), TRANSIENT),
        (named("InvalidResponseError", "non-XML response from server; Response code: 503"), TRANSIENT),
        (named("SmsError", "unexpected response 503: no such number"), None),
        (named("SmsError", "error 503: no such number"), None),
        (named("ValidationError", "not a number: 'HTTP 503'"), None),
        (ValueError("status 503 is not allowed"), None),
        (EOFError("Ran out of input"), None),
        (EOFError("connection closed while reading HTTP status line"), TRANSIENT),
    ],
    ids=repr,
)
def test_weaker_signs_count_only_in_an_error_that_a_library_raised(library, error, expected):
    assert judged(throw, copy.copy(error)).verdict is None
    assert judged(library.throw, error).verdict is expected


def test_the_last_answer_outranks_the_errors_of_earlier_tries():
    assert verdict(VendorError(status=404, errors=(VendorError(status=503),))) is PERMANENT


def test_a_failed_certificate_outranks_the_class_name():
    error = type("ErpConnectionError", (Exception,), {})("[SSL: CERTIFICATE_VERIFY_FAILED] expired")
    assert verdict(error) is PERMANENT
