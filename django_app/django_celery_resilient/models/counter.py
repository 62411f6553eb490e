"""Shared numbers, and the revision by which workers notice that a control has changed."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar

from django.db import models, transaction

M = TypeVar("M", bound=models.Model)
T = TypeVar("T")


class Counter(models.Model):
    """A row that the fleet shares: the controls' revision or, on MySQL, the lock on a policy's limits."""

    REVISION = "revision"

    name = models.CharField(primary_key=True, max_length=64)
    value = models.FloatField(default=0)

    class Meta:
        db_table = "resilient_counter"
        default_permissions = ()

    def __str__(self) -> str:
        return self.name

    @classmethod
    def locked(cls, name: str, using: str) -> Self:
        """The counter, locked until the caller's transaction ends."""
        return cls.objects.using(using).select_for_update().get_or_create(name=name)[0]

    @classmethod
    def revise(cls, using: str) -> int:
        """Tell the workers that a control has changed, and return the new revision."""
        with transaction.atomic(using):
            counter = cls.locked(cls.REVISION, using)
            counter.value += 1
            counter.save(using=using)
        return int(counter.value)


class WatchedQuerySet(models.QuerySet[M]):
    """Bulk writes send no signal, so they raise the revision here."""

    def update(self, **kwargs: Any) -> int:
        return self._revised(super().update(**kwargs))

    def bulk_create(self, objs: Iterable[M], *args: Any, **kwargs: Any) -> list[M]:
        return self._revised(super().bulk_create(objs, *args, **kwargs))

    def _revised(self, result: T) -> T:
        Counter.revise(self.db)
        return result


def watched(model: type[M]) -> type[M]:
    """Raise the revision whenever a row of the model is saved or deleted."""
    models.signals.post_save.connect(_revise, sender=model)
    models.signals.post_delete.connect(_revise, sender=model)
    return model


def _revise(using: str, **_kwargs: Any) -> None:
    Counter.revise(using)
