"""Subcommands that change jobs."""

import sys
from argparse import ArgumentParser
from typing import Any

from django_celery_resilient.ledger.revocations import PENDING
from django_celery_resilient.management.output import Report
from django_celery_resilient.management.subcommands.base import BulkSubcommand, NotedSubcommand
from django_celery_resilient.operations import batches
from django_celery_resilient.queries.durations import parse_duration


class RunNow(BulkSubcommand):
    """End the waits of waiting jobs."""

    action, done = "run_now", "Jobs made due"


class Postpone(BulkSubcommand):
    """Keep jobs from running for a while."""

    action, done = "postpone", "Jobs postponed"

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--for", dest="length", required=True, metavar="DURATION", help="From now: 90s, 2h."
        )

    def keywords(self) -> dict[str, Any]:
        return {"seconds": parse_duration(self.options.length)}


class Cancel(NotedSubcommand):
    """Cancel jobs. One that is running ends its attempt and gets no other."""

    action, done = "cancel", "Jobs cancelled"


class Purge(Cancel):
    """Cancel all the jobs that wait in the ledger, which `celery purge` cannot see."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "-f", "--force", "--noinput", "--no-input", action="store_true", help="Do not ask."
        )
        parser.set_defaults(all=True)

    @property
    def filters(self) -> dict[str, Any]:
        return {"state": PENDING} | super().filters

    def run(self) -> Report:
        if not (self.options.force or self.options.dry_run or self._is_confirmed()):
            raise ValueError("Nothing was cancelled. Answer yes, or give --force.")
        return super().run()

    def _is_confirmed(self) -> bool:
        count = batches.matching(self.filters, self.action).count()
        question = f"Cancel {count:,} jobs? This cannot be undone. [y/N] "
        return sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes")
