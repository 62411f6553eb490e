"""Reading the audit of people's actions."""

from django.db.models import F, Q, QuerySet

from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Action


def recorded_actions(actor: str = "") -> QuerySet[Action]:
    """Newest first, all or one person's. Each has its job's `key` and its letter's `error_type`, if any.

    The audit stores neither, so that erasing a job leaves no trace of its key.
    """
    rows = Action.objects.using(write_alias()).order_by("-pk")
    if actor:
        rows = rows.filter(Q(actor__iexact=actor) | Q(actor__iexact=f"{actor} (command line)"))
    return rows.annotate(
        task_name=F("job__task_name"),
        task_id=F("job__task_id"),
        key=F("job__key"),
        error_type=F("job__letter__error_type"),
    )
