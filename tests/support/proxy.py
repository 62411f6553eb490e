"""A TCP proxy on loopback whose connections a test can freeze, as a firewall or a stuck pooler would."""

import socket
import threading
from contextlib import suppress

from tests.support.servers.base import HOST


class Proxy:
    def __init__(self, port):
        self._target, self._links = (HOST, int(port)), []
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        for end in (self._listener, *(end for link in self._links for end in link.ends)):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def freeze(self, having_sent=b""):
        """Silence the open connections whose last request holds those bytes, and count them."""
        chosen = [link for link in self._links if link.is_open and having_sent in link.last_request]
        for link in chosen:
            link.is_open = False
        return len(chosen)

    def _accept(self):
        with suppress(OSError):
            while True:
                self._links.append(_Link(self._listener.accept()[0], socket.create_connection(self._target)))


class _Link:
    def __init__(self, client, server):
        self.ends, self.is_open, self.last_request = (client, server), True, b""
        for source, sink in (self.ends, self.ends[::-1]):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_on, args=(source, sink), daemon=True).start()

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                if source is self.ends[0]:
                    self.last_request = data
                if self.is_open:
                    sink.sendall(data)
            self.is_open = False
            sink.shutdown(socket.SHUT_RDWR)
