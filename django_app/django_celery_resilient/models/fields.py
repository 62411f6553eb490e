"""Building blocks that several models share."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.backends.ddl_references import Statement
from django.utils.functional import Promise
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.states import State

STATES: dict[StrEnum, str | Promise] = {
    State.QUEUED: _("Queued"),
    State.WAITING: _("Waiting"),
    State.HELD: _("Held"),
    State.CLAIMED: _("Claimed"),
    State.RUNNING: _("Running"),
    State.INLINE: _("Running in its caller"),
    State.FINISHING: _("Finishing"),
    State.UNNOTIFIED: _("Waiting to notify Celery"),
    State.SUCCEEDED: _("Succeeded"),
    State.FAILED: _("Failed, no dead letter"),
    State.DEAD: _("Dead"),
    State.DISCARDED: _("Discarded"),
    State.CANCELLED: _("Cancelled"),
    State.PUBLISHED: _("Handed to the broker"),
}

CAUSES: dict[StrEnum, str | Promise] = {
    Cause.ERROR: _("Error"),
    Cause.TIMEOUT: _("Timeout"),
    Cause.CRASH: _("Crash"),
    Cause.SHUTDOWN: _("Shutdown"),
    Cause.RETRY: _("Task's own retry"),
    Cause.REQUEUE: _("Requeue"),
    Cause.SNOOZE: _("Snooze"),
    Cause.SLEEP: _("Sleeping step"),
    Cause.POLL: _("Polling step"),
    Cause.SIGNAL: _("Signal"),
    Cause.CHILDREN: _("Its children"),
    Cause.PARENT: _("Release by its parent"),
    Cause.ETA: _("Scheduled time"),
    Cause.BREAKER: _("Open breaker"),
    Cause.PAUSE: _("Pause"),
    Cause.UNIQUE: _("A job with the same unique key"),
    Cause.REPLAY: _("Replay"),
    Cause.NOTIFY: _("Broker or result backend"),
}

REASONS: dict[StrEnum, str | Promise] = {
    Reason.PERMANENT: _("Permanent error"),
    Reason.UNKNOWN_ERROR: _("Unknown error"),
    Reason.EXHAUSTED: _("Out of attempts"),
    Reason.TIMEOUT: _("Timed out"),
    Reason.DEADLINE: _("Past its deadline"),
    Reason.CRASHED: _("Crashed"),
    Reason.EXPIRED: _("Expired"),
    Reason.UNREGISTERED: _("Unregistered task"),
    Reason.UNDECODABLE: _("Undecodable message"),
    Reason.CHORD_BROKEN: _("Broken chord"),
    Reason.CODE_CHANGED: _("Code changed"),
    Reason.CANCELLED: _("A child was cancelled"),
}


def choices(labels: dict[StrEnum, str | Promise]) -> list[tuple[str, Any]]:
    """Plain strings, so that migrations do not import the core's enums."""
    return [(member.value, label) for member, label in labels.items()]


class SparseIndex(models.Index):
    """Leaves out the rows whose first field is NULL, on the databases that can.

    An index with a `condition` would do the same, but MySQL would then get no index at all.
    """

    def create_sql(
        self,
        model: type[models.Model],
        schema_editor: BaseDatabaseSchemaEditor,
        using: str = "",
        **kwargs: Any,
    ) -> Statement:
        condition = self.condition_on(schema_editor.connection)
        index = models.Index(fields=self.fields, name=self.name, condition=condition)
        return index.create_sql(model, schema_editor, using, **kwargs)

    def condition_on(self, connection: BaseDatabaseWrapper) -> models.Q | None:
        is_partial = connection.features.supports_partial_indexes
        return models.Q(**{f"{self.fields[0]}__isnull": False}) if is_partial else None


class FilledIndex(SparseIndex):
    """Leaves out the rows in which `filled` is NULL and, on PostgreSQL, those that are not in `states`."""

    def __init__(self, *, filled: str, states: Iterable[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filled, self.states = filled, [str(state) for state in states]

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, {**kwargs, "filled": self.filled, "states": self.states}

    def condition_on(self, connection: BaseDatabaseWrapper) -> models.Q | None:
        if not connection.features.supports_partial_indexes:
            return None
        in_states = {"state__in": self.states} if self.states and connection.vendor == "postgresql" else {}
        return models.Q(**{f"{self.filled}__isnull": False}, **in_states)


class PartitionIndex(SparseIndex):
    """On PostgreSQL, holds only the jobs that have a partition, and the successes that a breaker counts."""

    def condition_on(self, connection: BaseDatabaseWrapper) -> models.Q | None:
        is_wanted = ~models.Q(partition="") | models.Q(for_breaker=True)
        return is_wanted if connection.vendor == "postgresql" else None


class StateIndex(SparseIndex):
    """On PostgreSQL, holds only the jobs in the given states."""

    def __init__(self, *, states: Iterable[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.states = [str(state) for state in states]

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, {**kwargs, "states": self.states}

    def condition_on(self, connection: BaseDatabaseWrapper) -> models.Q | None:
        return models.Q(state__in=self.states) if connection.vendor == "postgresql" else None
