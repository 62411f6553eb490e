"""Small loopback servers that misbehave on request."""

import contextlib
import socket
import socketserver
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler

import pytest

from celery_resilient.classify import Verdict, classify

NOW = 1_800_000_000.0  # Fri, 15 Jan 2027 08:00:00 GMT
SHORT, LONG = 0.3, 20
TRANSIENT, PERMANENT, TIMEOUT = Verdict.TRANSIENT, Verdict.PERMANENT, Verdict.TIMEOUT


def raised(call, *args, **kwargs):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        call(*args, **kwargs)
    return caught.value


def judged(call, *args, **kwargs):
    return classify(raised(call, *args, **kwargs), now=NOW)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    tls = None

    def finish_request(self, request, client_address):
        with contextlib.suppress(OSError):  # Clients are meant to hang up on it.
            if self.tls:
                request = self.tls.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)


@contextlib.contextmanager
def serving(handler, tls=None):
    with Server(("127.0.0.1", 0), handler) as server:
        server.tls = tls
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def answering(status, headers=None, body="{}"):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response_only(status)
            usual = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            for name, value in (usual | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else body.encode())

        do_HEAD = do_POST = do_PUT = do_GET  # noqa: N815

    return serving(Handler)


def s3_error(status, code):
    return answering(status, body=f"<Error><Code>{code}</Code></Error>")


def exception_event(code):
    """Encode one message of an AWS event stream."""
    headers = b"".join(
        struct.pack("!B", len(name)) + name + struct.pack("!BH", 7, len(value)) + value
        for name, value in ((b":message-type", b"exception"), (b":exception-type", code.encode()))
    )
    payload = b'{"message": "no"}'
    prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack("!I", zlib.crc32(message))


def greeting(line):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(line)

    return serving(Handler)


class Silent(socketserver.StreamRequestHandler):
    def handle(self):
        self.rfile.read()


class HangsUp(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.recv(65536)


@contextlib.contextmanager
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@contextlib.contextmanager
def never_accepting():
    """With its backlog full, Linux leaves further attempts to connect unanswered."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()[1]
