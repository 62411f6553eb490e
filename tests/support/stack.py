"""Real workers on a real broker and database, with the test's own process pointed at the same ones.

with Stack(folder, broker=redis.fresh_url(), database=postgres.create_database(), modules=[tasks]) as stack:
    worker = stack.start_worker()
    tasks.flaky.delay()
    eventually(lambda: Job.objects.get().state == "succeeded")
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from celery import current_app
from django.contrib import admin
from django.db import connections
from django.test import override_settings

from django_celery_resilient.ledger import connection, controls
from tests.project import config
from tests.support import schema

ROOT = Path(__file__).parents[2]

ENVIRONMENT = {
    "DJANGO_SETTINGS_MODULE": "tests.project.settings",
    "C_FORCE_ROOT": "1",
    # Where bytecode is not kept, as in many containers, compiling would be most of a worker's start.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(ROOT / ".pytest_cache" / "bytecode"),
}


def eventually(condition, timeout=30):
    """Wait for a true value and return it. An exception counts as not yet, until the time is up."""
    give_up = time.monotonic() + timeout
    while True:
        try:
            value = condition()
            assert value, f"still {value!r} after {timeout} s"
        except Exception:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.05)
        else:
            return value


def sqlite_in(folder):
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": str(folder / "db.sqlite3"),
        "OPTIONS": {"timeout": 20},
    }


class Process:
    """A command of the project, in a process group of its own."""

    def __init__(self, arguments, log, env, *, python=sys.executable, cwd=ROOT):
        self._log = log
        with log.open("a") as output:
            self.process = subprocess.Popen(
                [python, *arguments],
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def alive(self):
        return self.process.poll() is None

    def signal_all(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop(self, number=signal.SIGTERM, timeout=30):
        self.process.send_signal(number)
        return self.process.wait(timeout)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.process.wait()


class Stack:
    def __init__(
        self, folder, *, broker, database, modules, backend=None, task_cls=None, celery=(), django=()
    ):
        self.folder, self.processes = folder, []
        self.config = {
            "folder": str(folder),
            "modules": [getattr(module, "__name__", module) for module in modules],
            "task_cls": task_cls,
            "celery": {"broker_url": broker, "result_backend": backend, **dict(celery)},
            "django": {"DATABASES": {"default": database}, **dict(django)},
        }

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.enter_context(mock.patch.dict(os.environ, {config.VARIABLE: json.dumps(self.config)}))
            settings = dict(self.config["django"])
            cleanup.enter_context(_default_database(settings.pop("DATABASES")["default"]))
            # An app that the settings add registers its models with the admin.
            cleanup.callback(setattr, admin.site, "_registry", dict(admin.site._registry))
            cleanup.enter_context(override_settings(**settings))
            self.migrate()
            self.app = cleanup.enter_context(_current_app(self.config))
            cleanup.callback(self.kill_all)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def migrate(self):
        schema.migrate()

    def start(self, *arguments, env=()):
        """Start `python <arguments>` with the project's settings."""
        env = os.environ | ENVIRONMENT | dict(env)
        self.processes.append(Process(arguments, self.folder / f"process{len(self.processes)}.log", env))
        return self.processes[-1]

    def start_worker(self, *options, pool="prefork", concurrency=2, env=(), wait=True):
        name = f"worker{len(self.processes)}@test"
        common = f"-l INFO --without-mingle --without-gossip -n {name} -P {pool} -c {concurrency}".split()
        worker = self.start("-m", "celery", "-A", "tests.project.app", "worker", *common, *options, env=env)
        worker.name = name
        return self.ready(worker) if wait else worker

    def start_workers(self, count, *options, **choices):
        """Start workers side by side, which is quicker than one after another."""
        workers = [self.start_worker(*options, wait=False, **choices) for _ in range(count)]
        return [self.ready(worker) for worker in workers]

    def ready(self, worker):
        eventually(lambda: f"{worker.name} ready" in worker.log or not worker.alive, timeout=60)
        assert f"{worker.name} ready" in worker.log, worker.log
        return worker

    def environment_with(self, **django):
        """An `env` that changes Django's settings for one process."""
        return {config.VARIABLE: json.dumps(self.config | {"django": self.config["django"] | django})}

    def stop_server(self, server):
        """Kill a database, and drop the test's own connections to it."""
        server.kill()
        connections["default"].close()
        connection.shared.close()

    def kill_all(self):
        for process in self.processes:
            process.kill()

    def logs(self):
        return "\n".join(
            f"--- process {index}\n{each.log[-4000:]}" for index, each in enumerate(self.processes)
        )


@contextmanager
def _default_database(database):
    def use(settings):
        connections["default"].close()
        del connections["default"]
        connections.settings["default"] = settings
        connection.shared.close()
        controls.reset()

    previous = connections.settings["default"]
    # The pool is for the workers. This process outlives the server.
    options = {name: value for name, value in database.get("OPTIONS", {}).items() if name != "pool"}
    use(connections.configure_settings({"default": database | {"OPTIONS": options}})["default"])
    try:
        yield
    finally:
        use(previous)


@contextmanager
def _current_app(choices):
    previous = current_app._get_current_object()
    app = config.make_app(choices)
    try:
        # Other threads have no current app, and Celery's own default would send to localhost.
        with mock.patch("celery._state.default_app", app):
            yield app
    finally:
        previous.set_current()
        app.close()
