"""`manage.py resilient`: all that the admin does, for a terminal or a script."""

import getpass
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from celery_resilient.core.encryption import MissingKey
from celery_resilient.execution.error_text import LONGEST_MESSAGE, shown
from celery_resilient.ledger import LedgerUnavailable
from django_celery_resilient.management import output
from django_celery_resilient.management.subcommands import SUBCOMMANDS


class Command(BaseCommand):
    help = "Look at and act on jobs, dead letters, pauses, breakers and policies."
    requires_system_checks = ()  # An incident is no time to be kept out by an unrelated check.

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="subcommand")
        for name, subcommand in SUBCOMMANDS.items():
            own = subparsers.add_parser(name, help=subcommand.__doc__, description=subcommand.__doc__)
            subcommand.add_arguments(own)
            own.add_argument("--json", action="store_true", help="Print JSON.")
            if subcommand.changes:
                own.add_argument("--dry-run", action="store_true", help="Only say what would change.")
            own.add_argument("--actor", help="Who to name in the audit. By default, the system's user.")
            _accept_djangos_options(own)

    def handle(self, *_args: Any, **options: Any) -> None:
        given = Namespace(**options | {"actor": options["actor"] or _user()})
        try:
            report = SUBCOMMANDS[given.subcommand](given).run()
        except ValidationError as error:
            raise CommandError(output.inert(" ".join(error.messages))) from error
        except (ValueError, MissingKey) as error:
            raise CommandError(output.inert(str(error))) from error
        except (Error, LedgerUnavailable) as error:
            cause = output.inert(shown(str(error).strip(), LONGEST_MESSAGE))
            raise CommandError(f"The database is away, or is not migrated: {cause}", returncode=2) from error
        self.stdout.write(output.as_json(report.data) if given.json else report.text)
        if report.problem:
            raise CommandError(report.problem)


def _accept_djangos_options(parser: ArgumentParser) -> None:
    """People write them last, where argparse hands them to the subcommand."""
    hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
    parser.add_argument("-v", "--verbosity", type=int, **hidden)
    for option in ("--settings", "--pythonpath"):
        parser.add_argument(option, **hidden)
    for flag in ("--traceback", "--no-color", "--force-color", "--skip-checks"):
        parser.add_argument(flag, action="store_true", **hidden)


def _user() -> str:
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # A container's user may have no name.
        return "command line"
