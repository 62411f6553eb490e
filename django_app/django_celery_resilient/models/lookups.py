"""Finding a key or partition by its true value, when it was made from a secret and is stored as a digest."""

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import lookups

from celery_resilient.core.text import hidden
from django_celery_resilient.models.gates import Circuit, Pause
from django_celery_resilient.models.job import Job
from django_celery_resilient.models.letter import DeadLetter


class _In(lookups.In):
    def get_prep_lookup(self) -> Any:
        values = super().get_prep_lookup()
        if not self.rhs_is_direct_value():
            return values
        return [*values, *(hidden(value) for value in values if isinstance(value, str))]


class _Exact(lookups.Exact):
    def as_sql(self, compiler: Any, connection: BaseDatabaseWrapper) -> Any:
        if isinstance(self.rhs, str):
            return compiler.compile(_In(self.lhs, [self.rhs]))
        return super().as_sql(compiler, connection)


def register() -> None:
    """Make `=` and `in` on keys and on gates' partitions match a value's digest too.

    The partitions of jobs and letters are left to `queries.partitions`, because their lists need one value to
    follow their index.
    """
    for model, name in ((Job, "key"), (DeadLetter, "key"), (Pause, "partition"), (Circuit, "partition")):
        field: Any = model._meta.get_field(name)
        field.register_lookup(_In)
        field.register_lookup(_Exact)
