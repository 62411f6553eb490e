"""The one definition of how letters and jobs are chosen: in the admin, by commands and by batches.

    LetterFilters({"task": "shop.send_order", "since": "2h", "reason": "Unknown error"}).apply()

Values are plain strings, or lists of them. `None` means that a filter is not given. An unknown name, a bad
value or a blank one is a `BadFilter`, so that a slip never chooses more rows than were meant.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_celery_resilient import times
from django_celery_resilient.models import Attempt, BatchLetter, DeadLetter, Job
from django_celery_resilient.models.fields import CAUSES, REASONS, STATES, choices
from django_celery_resilient.queries import partitions
from django_celery_resilient.queries.attempts import REPEATS_STEP_FAILURE
from django_celery_resilient.queries.fields import Ids, Moment, Name, SomeOf, integer_ids
from django_celery_resilient.queries.spelling import key_endings, spellings

M = TypeVar("M", DeadLetter, Job)

NO_POLICY = "(none)"
"""Stands for the blank policy of tracked tasks, since a blank filter is refused."""
BY_KEY = frozenset({"q", "key"})
SELECTIVE_FILTERS = BY_KEY | {"task_id", "ids", "batch", "attempt"}
"""The filters that lead to particular rows, by an index of their own or through another table."""


class BadFilter(ValueError):
    """Filters that cannot be applied. The message names each one at fault."""


class Filters(forms.Form, Generic[M]):
    model: type[M]
    time_field: ClassVar[str]

    q = Name(label=_("Key or task id"), help_text=_("A key or a task id, in any usual spelling."))
    key = Name(label=_("Key"), help_text=_("The exact key."))
    task_id = Name(label=_("Task id"), help_text=_("The exact task id."))
    task = Name(label=_("Task"), help_text=_("The task's full name."))
    policy = Name(label=_("Policy"), help_text=_("The policy's name, or (none) for tracked tasks."))
    queue = Name(label=_("Queue"), help_text=_("The queue's name."))
    partition = Name(label=_("Partition"), help_text=_("The partition's value."))
    since = Moment(label=_("From"), help_text=_("A time such as 2030-01-31 14:05, or 2h for two hours ago."))
    until = Moment(label=_("To"), end=True, help_text=_("The last second, minute or day to include."))

    def __init__(self, data: Mapping[str, Any]) -> None:
        given = {name: value for name, value in data.items() if value is not None}
        super().__init__({_spelled(name): _text(value) for name, value in given.items()})

    def clean(self) -> None:
        for name, text in self.data.items():
            if name not in self.fields:
                self.add_error(None, self._unknown(name))
            elif not text.strip():
                self.add_error(name, gettext("Give a value, or leave this filter out."))
        since, until = self.cleaned_data.get("since"), self.cleaned_data.get("until")
        if since and until and since >= until:
            raise ValidationError({"until": gettext("The end of the range is before its start.")})

    @property
    def problems(self) -> list[str]:
        return [
            f"{name}: {message}" if name in self.fields else str(message)
            for name, messages in self.errors.items()
            for message in messages
        ]

    @property
    def values(self) -> dict[str, Any]:
        """The given filters, cleaned."""
        if not self.is_valid():
            raise BadFilter(" ".join(self.problems))
        return {name: value for name, value in self.cleaned_data.items() if name in self.data}

    def stored(self) -> dict[str, str]:
        """Strings that choose the same rows later, in any time zone: "2h" becomes an instant.

        A secret partition becomes its digest.
        """
        stored = {name: _text(value) for name, value in self.values.items()}
        return stored | {"partition": self._partitions[0]} if self._partitions else stored

    def apply(self, rows: QuerySet[M] | None = None, *, but: Collection[str] = ()) -> QuerySet[M]:
        """Narrow the rows, which are all of them by default. `but` names columns to leave unfiltered."""
        rows = self.model._default_manager.all() if rows is None else rows
        given = [(name, value) for name, value in self.by_column.items() if name not in but]
        return rows.filter(*(self._condition(name, value) for name, value in given))

    @property
    def by_column(self) -> dict[str, Any]:
        """The values as the table has them, under its names for them."""
        values = {self.column(name): value for name, value in self.values.items()}
        if forms := self._partitions:
            values["partition"] = forms[0] if len(forms) == 1 else forms
        return values | {"policy": ""} if values.get("policy") == NO_POLICY else values

    @cached_property
    def _partitions(self) -> list[str]:
        typed = self.values.get("partition")
        return partitions.stored_forms(typed) if typed else []

    @staticmethod
    def column(name: str) -> str:
        return {"task": "task_name", "ids": "pk", "root": "root_id", "group": "group_id"}.get(name, name)

    def _condition(self, name: str, value: Any) -> Q:
        special: dict[str, Callable[[], Q]] = {
            "q": lambda: _search(value),
            "batch": lambda: Q(pk__in=BatchLetter.objects.filter(batch__in=value).values("letter")),
            "attempt": lambda: Q(
                Exists(Attempt.objects.filter(~REPEATS_STEP_FAILURE, job=OuterRef("pk"), cause__in=value))
            ),
            "root_id": lambda: Q(root_id=value) | Q(task_id=value),
            "since": lambda: Q(**{f"{self.time_field}__gte": value}),
            "until": lambda: Q(**{f"{self.time_field}__lt": value}),
        }
        if name in special:
            return special[name]()
        return Q(**{f"{name}__in" if isinstance(value, list) else name: value})

    def _unknown(self, name: str) -> str:
        near = get_close_matches(name, self.fields, 1) or self.fields
        message = gettext("There is no filter “%(name)s”. Try: %(near)s.")
        return message % {"name": name, "near": ", ".join(near)}


class LetterFilters(Filters[DeadLetter]):
    """Times are those of the latest death."""

    model = DeadLetter
    time_field = "died_at"

    status = SomeOf(DeadLetter.Status.choices, label=_("Status"))
    reason = SomeOf(choices(REASONS), label=_("Reason"))
    kind = Name(label=_("Cause"), help_text=_("The id of a cause: one task, error type and position."))
    ids = integer_ids(label=_("Ids"))
    batch = integer_ids(label=_("Replayed by batch"))


class JobFilters(Filters[Job]):
    """Times are those of the last change."""

    model = Job
    time_field = "updated_at"

    state = SomeOf(choices(STATES), label=_("State"))
    waiting_for = SomeOf(choices(CAUSES), label=_("Waiting for"))
    attempt = SomeOf(choices(CAUSES), label=_("An attempt ended in"))
    gate = Name(label=_("Held by"), help_text=_("The breaker or pause that holds the jobs."))
    root = Name(label=_("Workflow"), help_text=_("The task id of a chain's first job."))
    group = Name(label=_("Group or chord"), help_text=_("The id of a Celery group or chord."))
    ids = Ids(forms.UUIDField(), label=_("Ids"))


def _search(text: str) -> Q:
    endings = (Q(key__endswith=ending) for ending in key_endings(text))
    return Q(Q(key__in=spellings(text)), Q(task_id__in=spellings(text)), *endings, _connector=Q.OR)


def _spelled(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return datetime.fromtimestamp(times.epoch(value), UTC).isoformat(timespec="microseconds")
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)
