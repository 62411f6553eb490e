"""The `celery-resilient-demo` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec

_EXTRA = ("dj_database_url", "flower", "requests")


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if not all(map(find_spec, _EXTRA)):
        sys.exit("The demo needs its extra. Get it with: pip install 'celery-resilient[demo]'")
    from resilient_demo.launch import run
    from resilient_demo.services import DemoError

    try:
        run(options.port, options.flower_port, options.broker, options.database)
    except DemoError as error:
        sys.exit(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="celery-resilient-demo",
        description="Run a small shop with a flaky ERP, a worker, the admin and Flower, until Ctrl-C.",
    )
    parser.add_argument("--port", type=port, default=8000, help="of the shop and the admin (default: 8000)")
    parser.add_argument("--flower-port", type=port, default=5555, metavar="PORT", help="default: 5555")
    parser.add_argument(
        "--broker", type=_url, metavar="URL", help="redis://... or amqp://... (default: a temporary folder)"
    )
    parser.add_argument(
        "--database",
        type=_url,
        metavar="URL",
        help="postgres://..., mysql://... or sqlite:///...; the demo adds its tables and a superuser "
        "named demo to it (default: a temporary SQLite file)",
    )
    return parser


def port(text: str) -> int:
    if not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError("a port is a number from 1 to 65535")
    return int(text)


def _url(text: str) -> str:
    scheme, separator, rest = text.strip().partition("://")
    return scheme.lower() + separator + rest
