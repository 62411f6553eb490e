import errno
import ftplib
import smtplib
import socket
import socketserver
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import kombu
import pytest
import redis as redis_py

from celery_resilient.classify import classify
from tests.classify.support import (
    LONG,
    NOW,
    PERMANENT,
    SHORT,
    TIMEOUT,
    TRANSIENT,
    Silent,
    greeting,
    judged,
    never_accepting,
    raised,
    refusing,
    serving,
)


def mail_server(replies):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                self.wfile.write(b"%d so be it\r\n" % replies.get(line[:4].decode().upper(), 250))

    return serving(Handler)


def send_mail(server, timeout=LONG):
    def send(port):
        with smtplib.SMTP("127.0.0.1", port, local_hostname="test", timeout=timeout) as smtp:
            smtp.sendmail("a@example.com", ["b@example.com"], "hello")

    with server as port:
        return judged(send, port).verdict


@pytest.mark.parametrize("command", ["MAIL", "RCPT", "DATA"])
@pytest.mark.parametrize(("code", "verdict"), [(451, TRANSIENT), (550, PERMANENT)])
def test_smtp_codes_run_the_other_way_from_http(command, code, verdict):
    assert send_mail(mail_server({command: code, "QUIT": 221})) is verdict


def test_smtp_tells_a_failed_connection_from_silence():
    assert send_mail(refusing()) is TRANSIENT
    assert send_mail(never_accepting(), SHORT) is TRANSIENT
    assert send_mail(serving(socketserver.BaseRequestHandler)) is TRANSIENT
    assert send_mail(serving(Silent), SHORT) is TIMEOUT


@pytest.mark.parametrize(
    ("line", "verdict"),
    [(b"421 too many users\r\n", TRANSIENT), (b"530 not you\r\n", PERMANENT), (b"", TRANSIENT)],
    ids=["421", "530", "hangs up"],
)
def test_ftp_is_judged_by_its_reply(line, verdict):
    with greeting(line) as port, closing(ftplib.FTP(timeout=LONG)) as ftp:
        assert judged(ftp.connect, "127.0.0.1", port).verdict is verdict


@pytest.mark.parametrize(
    ("error", "verdict"),
    [
        (BrokenPipeError(), TRANSIENT),
        (TimeoutError(), TIMEOUT),
        (OSError(errno.ENETUNREACH, ""), TRANSIENT),
        (OSError(errno.ENOENT, ""), None),
        (socket.gaierror(socket.EAI_AGAIN, ""), TRANSIENT),
        (socket.gaierror(socket.EAI_NONAME, ""), None),
        (ssl.SSLError(errno.ENETUNREACH, ""), None),
    ],
)
def test_an_errno_counts_only_in_its_own_number_space(error, verdict):
    assert classify(error, now=NOW).verdict is verdict


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        *((code, TRANSIENT) for code in ("UNAVAILABLE", "ABORTED", "RESOURCE_EXHAUSTED")),
        *((code, PERMANENT) for code in ("ALREADY_EXISTS", "NOT_FOUND", "INTERNAL")),
        ("DEADLINE_EXCEEDED", TIMEOUT),
    ],
)
def test_a_grpc_code_decides_with_or_without_googles_wrapper(code, verdict):
    grpc = pytest.importorskip("grpc")
    google = pytest.importorskip("google.api_core.exceptions")
    fail = grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(grpc.StatusCode[code], "no"))
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Test", {"Fail": fail})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with grpc.insecure_channel(f"ipv4:127.0.0.1:{port}") as channel:
            error = raised(channel.unary_unary("/Test/Fail"), b"", timeout=LONG)
    finally:
        server.stop(None).wait()
    for each in (error, google.from_grpc_error(error)):
        finding = classify(each, now=NOW)
        assert (finding.verdict, finding.why.split()[1]) == (verdict, code)


def redis_at(port, timeout=LONG, **options):
    limits = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    return redis_py.Redis("127.0.0.1", port, retry=None, protocol=2, **limits, **options)


@pytest.mark.parametrize(
    ("server", "verdict"),
    [(refusing, TRANSIENT), (never_accepting, TRANSIENT), (lambda: serving(Silent), TIMEOUT)],
)
def test_redis_tells_a_failed_connection_from_silence(server, verdict):
    with server() as port, redis_at(port, SHORT) as client:
        assert judged(client.ping).verdict is verdict


def test_a_bad_redis_command_or_password_is_permanent(redis):
    with (
        redis_at(redis.port) as client,
        redis_at(redis.port, username="nobody", password="wrong") as stranger,
    ):
        assert judged(client.execute_command, "NONSENSE").verdict is PERMANENT
        assert judged(stranger.ping).verdict is PERMANENT


@pytest.mark.parametrize("code", ["LOADING", "READONLY", "BUSY", "MASTERDOWN", "TRYAGAIN", "CLUSTERDOWN"])
def test_redis_loading_or_failing_over_is_transient(redis, code):
    with redis_at(redis.port) as client:
        assert judged(client.eval, f"return redis.error_reply('{code} not now')", 0).verdict is TRANSIENT


@pytest.mark.parametrize("transaction", [True, False])
@pytest.mark.parametrize(
    ("code", "verdict"), [("NOREPLICAS", TRANSIENT), ("BUSY", TRANSIENT), ("BUSYGROUP", PERMANENT)]
)
def test_a_redis_reply_means_the_same_inside_a_pipeline(redis, transaction, code, verdict):
    with redis_at(redis.port) as client:
        pipeline = client.pipeline(transaction).ping().eval(f"return redis.error_reply('{code} no')", 0)
        assert judged(pipeline.execute).verdict is verdict


def test_a_pipelined_commands_text_is_not_taken_for_the_reply(redis):
    with redis_at(redis.port) as client:
        pipeline = client.pipeline(False).execute_command("GET", "a", ") of pipeline caused error: BUSY x")
        assert judged(pipeline.execute).verdict is PERMANENT


@pytest.mark.parametrize("scheme", ["amqp", "redis"])
def test_a_broker_that_kombu_cannot_reach_is_transient(scheme):
    with refusing() as port, kombu.Connection(f"{scheme}://127.0.0.1:{port}") as connection:
        finding = judged(connection.ensure_connection, max_retries=0)
    assert finding.why == "OperationalError is transient (built-in kombu rule)"
