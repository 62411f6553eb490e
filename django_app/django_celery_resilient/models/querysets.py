"""The public actions on jobs and dead letters.

The operations that perform them import the models, so the app hands them in here when it is ready.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db import models

if TYPE_CHECKING:
    from django_celery_resilient.models import DeadLetter, Job  # noqa: F401


class Operations(NamedTuple):
    replay: Callable[..., int]
    discard: Callable[..., int]
    signal: Callable[..., int]
    cancel: Callable[..., int]


_registered: list[Operations] = []


def register(operations: Operations) -> None:
    _registered[:] = [operations]


class JobQuerySet(models.QuerySet["Job"]):
    def signal(self, name: str, value: Any = None, *, id: object = None, actor: str = "") -> int:  # noqa: A002
        """Send a signal to the unfinished jobs, in the caller's transaction, and return how many got it.

        A repeated `id` counts once. Otherwise it raises `Job.DoesNotExist` if no job is unfinished.
        """
        return _registered[0].signal(self, name, value, signal_id=id, actor=actor)

    def cancel(self, *, force: bool = False, note: str = "", actor: str = "") -> int:
        """Stop the unfinished jobs before their next steps, and return how many there were.

        Their bodies get `Cancelled` and may compensate, unless it is by `force`.
        """
        return _registered[0].cancel(self, force=force, note=note, actor=actor)


class DeadLetterQuerySet(models.QuerySet["DeadLetter"]):
    def replay(self, per_second: float | None = None, *, actor: str = "") -> int:
        """Give the open letters' jobs fresh attempts, and return how many there were."""
        return _registered[0].replay(self, per_second=per_second, actor=actor)

    def discard(self, note: str = "", *, actor: str = "") -> int:
        """Close the open letters and erase their payloads, and return how many there were."""
        return _registered[0].discard(self, note=note, actor=actor)
