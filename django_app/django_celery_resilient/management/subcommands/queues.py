"""Subcommands about queues: their backlogs, and sending their jobs elsewhere."""

from argparse import ArgumentParser

from django.db.models import Q
from kombu.exceptions import OperationalError

from celery_resilient.core.encryption import MissingKey
from celery_resilient.core.states import UNFINISHED
from celery_resilient.masking import mask_text
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report, table
from django_celery_resilient.management.subcommands.base import ChoosingSubcommand, Subcommand, require_known
from django_celery_resilient.models import ServedQueue
from django_celery_resilient.operations import exporting, moving
from django_celery_resilient.queries import queues
from django_celery_resilient.registry import loaded_app


class Queues(Subcommand):
    """List each queue's runnable jobs, the age of the oldest, and its live workers."""

    def run(self) -> Report:
        rows = [backlog._asdict() for backlog in queues.backlogs(write_alias())]
        return Report(rows, table(rows))


class Move(ChoosingSubcommand):
    """Send waiting jobs and dead letters to another queue, as after a queue was renamed."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--to", required=True, metavar="QUEUE", help="The queue that they go to.")
        parser.add_argument("--force", action="store_true", help="Even if that queue is not known.")

    def run(self) -> Report:
        options, jobs, queue = self.options, self.chosen(), self.options.to.strip()
        if not options.force:
            served = ServedQueue.objects.using(write_alias()).values_list("name", flat=True)
            require_known("queue", queue, {*served, *loaded_app().amqp.queues}, "If it is new, give --force.")
        moving.move(jobs.none(), queue)  # A dry run must refuse what the real one would.
        count = jobs.filter(moving.movable(queue)).count()
        if not options.dry_run:
            with self.progress(count) as advance:
                count = moving.move(jobs, queue, actor=options.actor, progress=advance)
        busy = jobs.filter(state__in=UNFINISHED).exclude(moving.movable(queue) | Q(queue=queue)).count()
        notes = [f"Left alone, as they are running: {busy:,}. Move them if they wait again."] * bool(busy)
        return self.counted("Jobs moved", count, *notes, running=busy)


class Export(ChoosingSubcommand):
    """Hand waiting jobs back to the broker as ordinary Celery messages. Exit with 1 if some had to stay."""

    @classmethod
    def add_arguments(cls, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--held", action="store_true", help="Also those behind a pause or a breaker.")
        parser.add_argument(
            "--with-steps", action="store_true", help="Also those with finished steps, which will run again."
        )

    def run(self) -> Report:
        options, app = self.options, loaded_app()
        jobs = exporting.of_app(self.chosen(), app)
        choices = {"held": options.held, "with_steps": options.with_steps}
        count = jobs.filter(wanted := exporting.exportable(**choices)).count()
        if not options.dry_run:
            try:
                with self.progress(count) as advance:
                    count = exporting.export(app, jobs, actor=options.actor, progress=advance, **choices)
            except (OperationalError, OSError, MissingKey) as error:
                raise ValueError(
                    f"The export stopped, and can be run again: {mask_text(str(error))}"
                ) from error
        rest = jobs.filter(state__in=UNFINISHED).exclude(wanted)
        on_request = rest.filter(exporting.exportable(held=True, with_steps=True))
        staying = {
            "Held (resume them, or give --held)": on_request.exclude(exporting.HAS_STEPS),
            "With finished steps (let them finish, or give --with-steps)": on_request.filter(
                exporting.HAS_STEPS
            ),
            "Running, or part of a workflow (let them finish, or cancel them)": rest.exclude(
                pk__in=on_request
            ),
        }
        notes = [f"{words}: {size:,}" for words, rows in staying.items() if (size := rows.count())]
        report = self.counted("Jobs exported", count, *notes, left=(left := rest.count()))
        return report._replace(problem=f"Jobs that stay in the ledger: {left:,}" if left else "")
