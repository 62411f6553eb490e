"""The life cycle that all servers share."""

import atexit
import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from .keeper import KeptProcess, unprivileged

HOST = "127.0.0.1"
START_TIMEOUT = 120

# Below the range that outgoing connections draw from, so that none takes a killed server's port.
PORTS = range(10_000, 25_000)


def free_port():
    while True:
        # Not the global generator: two runs with one seed would pick the same ports.
        port = random.SystemRandom().choice(PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port


class Server:
    """A server with its own port and folder, both kept until `close()` or the end of a `with` block."""

    stop_signal = signal.SIGTERM
    not_ready = (OSError,)  # What `_ping` raises until the server is up.

    def __init__(self):
        self.port = free_port()
        self.directory = None
        self._processes = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.close()

    @property
    def log(self):
        return self.directory / "server.log"

    def start(self):
        """Start, with the data of the last run if there was one, and wait until clients are served."""
        if self._processes:
            return self
        try:
            if self.directory is None:
                self._make_directory()
                self._prepare()
            self._launch()
            self._wait_for(self._ping)
        except BaseException:
            self.close()
            raise
        return self

    def stop(self):
        """Shut down cleanly and keep the data."""
        while self._processes:
            self._processes.pop().stop(self.stop_signal)

    def kill(self):
        """SIGKILL all of the server's processes and keep the data."""
        while self._processes:
            self._processes.pop().kill()

    def close(self):
        """End the server and delete its data."""
        self.stop()
        atexit.unregister(self.close)
        if self.directory is not None:
            shutil.rmtree(self.directory, ignore_errors=True)
            self.directory = None

    def _prepare(self):
        """Fill the new, empty folder."""

    def _launch(self):
        raise NotImplementedError

    def _ping(self):
        raise NotImplementedError

    def _environment(self):
        # Nothing else is inherited: a stray PGDATA or RABBITMQ_NODENAME would point at a real server.
        folder = str(self.directory)
        return {"PATH": os.environ["PATH"], "HOME": folder, "TMPDIR": folder, "LANG": "C.UTF-8"}

    def _make_directory(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"resilient-{type(self).__name__.lower()}-"))
        atexit.register(self.close)
        self._hand_over(self.directory)

    def _hand_over(self, path):
        if account := unprivileged():
            os.chown(path, account["user"], account["group"])

    def _write(self, name, *lines):
        path = self.directory / name
        path.write_text("".join(f"{line}\n" for line in lines))
        path.chmod(0o600)
        self._hand_over(path)

    def _run(self, *command):
        with self.log.open("ab") as output:
            options = {"cwd": self.directory, "env": self._environment(), **unprivileged()}
            done = subprocess.run(command, stdout=output, stderr=output, check=False, **options)
        if done.returncode:
            raise self._failure("could not be set up")

    def _spawn(self, *command):
        process = KeptProcess(command, directory=self.directory, env=self._environment(), log=self.log)
        self._processes.append(process)

    def _wait_for(self, ping):
        deadline = time.monotonic() + START_TIMEOUT
        while all(process.running for process in self._processes):
            try:
                return ping()
            except self.not_ready as error:
                if time.monotonic() > deadline:
                    raise self._failure(f"did not answer within {START_TIMEOUT} s") from error
            time.sleep(0.05)
        raise self._failure("exited while starting")

    def _failure(self, what):
        ending = self.log.read_text(errors="replace")[-4000:]
        return RuntimeError(f"{type(self).__name__} {what}. Its log ends:\n{ending}")
