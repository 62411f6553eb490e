"""Subcommands that change jobs."""

import sys
from argparse import ArgumentParser
from typing import Any

from django.db.models import QuerySet

from celery_resilient.core.states import PENDING
from django_celery_resilient.ledger.cancelling import cancellable
from django_celery_resilient.management.subcommands.base import BulkSubcommand, NotedSubcommand
from django_celery_resilient.operations import jobs
from django_celery_resilient.queries.durations import parse_duration, parse_moment


class RunNow(BulkSubcommand):
    """End the waits of waiting jobs."""

    action, done = "run_now", "Jobs made due"


class Postpone(BulkSubcommand):
    """Keep jobs from running for a while."""

    action, done = "postpone", "Jobs postponed"

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        end = parser.add_mutually_exclusive_group(required=True)
        end.add_argument("--for", dest="length", metavar="DURATION", help="From now: 90s, 2h.")
        end.add_argument("--not-before", metavar="TIME", help="Such as 14:30 or tomorrow 06:00.")

    def keywords(self) -> dict[str, Any]:
        if self.options.length is None:
            return {"until": parse_moment(self.options.not_before, ahead=True)}
        return {"seconds": parse_duration(self.options.length)}

    def eligible(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(jobs.postponable(jobs.end_of_postponement(**self.keywords())))

    def cautions(self, rows: QuerySet[Any]) -> dict[str, int]:
        later, ending = jobs.not_postponable(rows, jobs.end_of_postponement(**self.keywords()))
        return {
            "Left alone, as already due later": later,
            "Left alone, as they would expire or pass their deadline": ending,
        }


class _Cancelling(NotedSubcommand):
    action, done = "cancel", "Jobs cancelled"

    def cautions(self, rows: QuerySet[Any]) -> dict[str, int]:
        return {"Replays, whose dead letters open again": jobs.replays_among(rows)}


class Cancel(_Cancelling):
    """Cancel jobs. One with finished steps stops before its next, and may compensate."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument(
            "--force", action="store_true", help="Run no further step, not even to compensate."
        )

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"force": self.options.force}

    def eligible(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows.filter(cancellable(force=self.options.force))


class Purge(_Cancelling):
    """Cancel by force all the jobs that wait, also the retries and timers that `celery purge` leaves."""

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | {"force": True}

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

    def confirm(self, count: int) -> None:
        if self.options.force or self.options.dry_run:
            return
        question = f"Cancel {count:,} jobs? This cannot be undone. [y/N] "
        if not (sys.stdin.isatty() and input(question).strip().lower() in ("y", "yes")):
            raise ValueError("Nothing was cancelled. Answer yes, or give --force.")
