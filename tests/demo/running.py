"""The real command, on free ports."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.servers.base import free_port
from tests.support.stack import eventually

COMMAND = str(Path(sys.executable).with_name("celery-resilient-demo"))


class Demo:
    def __init__(self, folder, *options):
        port, flower_port = free_port(), free_port()
        self.url, self.flower_url = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{flower_port}"
        self.temporary, self._output = folder / "tmp", folder / "output"
        self.temporary.mkdir()
        with self._output.open("w") as output:
            self.process = psutil.Popen(
                [COMMAND, f"--port={port}", f"--flower-port={flower_port}", *options],
                stdout=output,
                stderr=output,
                cwd=folder,
                env=os.environ | {"TMPDIR": str(self.temporary)},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.wait(60)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def password(self):
        eventually(lambda: "Ctrl-C" in self.output or self.process.poll() is not None, timeout=90)
        assert "Password" in self.output, self.output
        return re.search(r"Password +(\S+)", self.output)[1]

    def log_in(self, page, username="demo", password=None):
        password = password or self.password
        page.goto(self.url)
        page.get_by_label("Username").fill(username)
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Log in").click()
        page.get_by_role("heading", name="The shop").wait_for()

    def stop(self, number):
        """Signal it as a terminal or a supervisor does. Return its exit code, and what it left behind."""
        family = self.process.children(recursive=True)
        assert len(family) >= 2
        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        code = self.process.wait(60)
        return code, [*filter(_lives, family), *self.temporary.iterdir()]


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
