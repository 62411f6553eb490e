"""The last release's files, taken from the git history, and a stack whose processes run them."""

import os
import subprocess

import pytest

from tests.support.stack import ENVIRONMENT, ROOT, Process, Stack

RELEASE = "77cbd39"


def extract(folder, *paths):
    archive = subprocess.run(["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("The release is taken from the git history, which is not here.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


class ReleasedStack(Stack):
    """Its processes run the release until `is_upgraded` is set. `script` is the module that `send` runs."""

    is_upgraded = False

    def __init__(self, folder, script, **options):
        super().__init__(folder, **options)
        (folder / "release").mkdir()
        self._script, self._release = script, extract(folder / "release", "celery_resilient", "django_app")

    def migrate(self):
        self.send("migrate")

    def start(self, *arguments, env=()):
        if self.is_upgraded:
            return super().start(*arguments, env=env)
        path = os.pathsep.join(map(str, (self._release, self._release / "django_app", ROOT)))
        env = os.environ | ENVIRONMENT | dict(env) | {"PYTHONPATH": path}
        log = self.folder / f"process{len(self.processes)}.log"
        self.processes.append(Process(arguments, log, env, cwd=self._release))
        return self.processes[-1]

    def send(self, *commands, env=()):
        sender = self.start("-m", self._script, *commands, env=env)
        assert sender.process.wait(90) == 0, sender.log
