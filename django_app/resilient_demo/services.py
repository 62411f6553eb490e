"""The demo's servers and processes, each stopped at the end of its `with` block."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import BaseServer
from typing import Self

from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler

from resilient_demo.choices import HOST

_STOP_WITHIN = 8


class DemoError(Exception):
    """The demo cannot run. The message says what to do."""


def listen(port: int, option: str) -> ThreadedWSGIServer:
    try:
        return ThreadedWSGIServer((HOST, port), WSGIRequestHandler)
    except OSError as error:
        raise DemoError(
            f"Port {port} cannot be used: {error.strerror}. Choose another with {option}."
        ) from None


@contextmanager
def serving(server: BaseServer) -> Iterator[None]:
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()


@contextmanager
def in_background(work: Callable[[threading.Event], None]) -> Iterator[None]:
    closing = threading.Event()
    thread = threading.Thread(target=work, args=(closing,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join(_STOP_WITHIN)


class CeleryCommand:
    """In a session of its own, so that Ctrl-C reaches only the demo, which then stops things in order."""

    def __init__(self, folder: Path, name: str, *options: str) -> None:
        self.name, self._options = name, options
        self._folder, self._log = folder, folder / f"{name}.log"

    def __enter__(self) -> Self:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "celery", "-A", "resilient_demo.celery", self.name, *self._options],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def __exit__(self, *_exc_info: object) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_WITHIN)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def keep_running(self) -> None:
        """Start it again if a visitor has killed it to see what happens. An exit of its own is an error."""
        code = self._process.poll()
        if code is not None and code > 0:
            raise DemoError(f"`celery {self.name}` exited. Its log ends:\n{self._log.read_text()[-2000:]}")
        if code is not None:
            print(f"`celery {self.name}` was stopped, and is starting again.", flush=True)
            self.__exit__()
            self.__enter__()
