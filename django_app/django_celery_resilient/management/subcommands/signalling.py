"""The subcommand that sends a signal."""

from argparse import ArgumentParser

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report
from django_celery_resilient.management.subcommands.base import Subcommand, add_filters
from django_celery_resilient.models import Job
from django_celery_resilient.operations import signalling
from django_celery_resilient.queries.filters import JobFilters


class Signal(Subcommand):
    """Send a signal to unfinished jobs, for `step.wait_for`."""

    changes = True

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("name", help="The signal's name.")
        parser.add_argument("ids", nargs="*", metavar="id", help="A job's id, as `list jobs` prints it.")
        parser.add_argument("--value", default="", help="JSON, or plain text. Without it the value is null.")
        parser.add_argument("--signal-id", metavar="ID", help="A repeat with the same id counts once.")
        parser.add_argument("--all", action="store_true", help="Needed if there is no id and no filter.")
        add_filters(parser, JobFilters, but=["ids"])

    def run(self) -> Report:
        options = self.options
        filters = self.filters | ({"ids": options.ids} if options.ids else {})
        if not (filters or options.all):
            raise ValueError("Give ids or filters, or --all to mean every one.")
        jobs, value = (
            JobFilters(filters).apply(Job.objects.using(write_alias())),
            signalling.typed_value(options.value),
        )
        try:
            with self.rolled_back_if_dry():
                count = signalling.send(
                    jobs, options.name, value, signal_id=options.signal_id, actor=options.actor
                )
        except Job.DoesNotExist as error:
            raise ValueError(str(error)) from None
        return self.counted(
            "Jobs signalled", count, *() if count else ["A signal with this id was sent before."]
        )
