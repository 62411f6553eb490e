"""The subcommand that sends a signal."""

from argparse import ArgumentParser

from django_celery_resilient.management.output import Report
from django_celery_resilient.management.subcommands.base import ChoosingSubcommand
from django_celery_resilient.models import Job
from django_celery_resilient.operations import signalling


class Signal(ChoosingSubcommand):
    """Send a signal to unfinished jobs, for `step.wait_for`."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        parser.add_argument("name", help="The signal's name.")
        super().add_arguments(parser)
        parser.add_argument("--value", default="", help="JSON, or plain text. Without it the value is null.")
        parser.add_argument("--signal-id", metavar="ID", help="A repeat with the same id counts once.")

    def run(self) -> Report:
        options = self.options
        jobs, value = self.chosen(), signalling.typed_value(options.value)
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
