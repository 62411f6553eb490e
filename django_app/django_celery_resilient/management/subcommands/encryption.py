"""The subcommand that rotates the encryption keys."""

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.management.output import Report
from django_celery_resilient.management.subcommands.base import Subcommand
from django_celery_resilient.models import Job
from django_celery_resilient.operations import rotation


class RotateKeys(Subcommand):
    """Encrypt with the first key every payload that has another key, or is stored in the clear."""

    changes = True

    def run(self) -> Report:
        with self.progress(Job.objects.using(write_alias()).count()) as advance:
            done = rotation.rotate(actor=self.options.actor, dry_run=self.options.dry_run, progress=advance)
        report = self.counted("Values encrypted", done.rewritten, left=done.left.total())
        reasons = (f"Values left as they were: {count:,} ({why})." for why, count in done.left.items())
        return report._replace(problem=" ".join(reasons))
