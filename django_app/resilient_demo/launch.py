"""Starting everything in order, and stopping it again."""

import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from socketserver import BaseServer

from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import WSGIServer

from resilient_demo import folder_broker, preflight
from resilient_demo.choices import HOST, Choices
from resilient_demo.erp_server import Erp
from resilient_demo.services import CeleryCommand, in_background, listen, serving

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_WELCOME = """
  Shop      {shop}/   (start here)
  Admin     {shop}/admin/
  Flower    {flower}/
  Username  {username}
  Password  {password}
  Logs      {folder}

Ctrl-C stops everything."""


def run(port: int, flower_port: int, broker: str | None, database: str | None) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        web = running.enter_context(listen(port, "--port"))
        listen(flower_port, "--flower-port").server_close()
        if broker:
            preflight.check_broker(broker)
        if database:
            database = preflight.checked_database_url(database)
        print("Starting the shop ...", flush=True)
        folder = running.enter_context(tempfile.TemporaryDirectory(prefix="resilient-demo-"))
        folder_broker.create(Path(folder))
        erp = running.enter_context(Erp())
        flower_url = f"http://{HOST}:{flower_port}"
        Choices(folder, broker, database, erp.url, flower_url, secrets.token_urlsafe(50)).export()
        preflight.start_django()
        _open_shop(running, web, erp, flower_port)


def _open_shop(running: ExitStack, web: WSGIServer, erp: BaseServer, flower_port: int) -> None:
    # Models can be imported only now that Django has its settings.
    import_module("resilient_demo.celery")
    from resilient_demo import shop

    chosen, password = Choices.read(), secrets.token_hex(6)
    shop.prepare(password)
    web.set_app(StaticFilesHandler(WSGIHandler()))
    running.enter_context(serving(erp))
    running.enter_context(serving(web))
    folder = Path(chosen.folder)
    commands = [
        CeleryCommand(folder, "flower", f"--address={HOST}", f"--port={flower_port}"),
        CeleryCommand(
            folder, "worker", "--concurrency=4", "--hostname=shop@%h", "-l", "INFO", "--without-mingle"
        ),
    ]
    for command in commands:
        running.enter_context(command)
    _supervise(commands, until=lambda: _answers(flower_port))
    running.enter_context(in_background(shop.let_customers_in))
    links = {"shop": f"http://{HOST}:{web.server_port}", "flower": chosen.flower_url}
    print(_WELCOME.format(**links, username=shop.USERNAME, password=password, folder=folder), flush=True)
    running.callback(_say_goodbye)
    _supervise(commands, until=lambda: False)


def _say_goodbye() -> None:
    with suppress(OSError):  # The terminal may be what has gone.
        print("Stopping ...", flush=True)


def _supervise(commands: Sequence[CeleryCommand], until: Callable[[], bool]) -> None:
    while not until():
        for command in commands:
            command.keep_running()
        time.sleep(0.2)


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _interrupt(*_args: object) -> None:
    """Only the first signal counts, so that a second Ctrl-C cannot cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
