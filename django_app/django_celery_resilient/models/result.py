"""The field behind `Job.result`."""

from typing import Any

from django.db import models

from celery_resilient.core.states import State
from celery_resilient.execution import outcomes


class ResultField(models.BinaryField):
    """A job's serialised result or error, which is kept past its end only with `keep_result=True`.

    As with a foreign key, an instance has two attributes: `stored_result` is the bytes, and `result`
    the value that the job returned, or None unless it has succeeded. Queries and assignments deal in bytes.
    """

    def get_attname(self) -> str:
        return f"stored_{self.name}"

    def get_attname_column(self) -> tuple[str, str]:
        return self.get_attname(), self.name

    def contribute_to_class(self, cls: type[models.Model], name: str, private_only: bool = False) -> None:
        super().contribute_to_class(cls, name, private_only)
        setattr(cls, name, property(self._value, self._store))

    def deconstruct(self) -> Any:
        """Migrations need only the column."""
        name, _, args, kwargs = super().deconstruct()
        return name, "django.db.models.BinaryField", args, kwargs

    def clone(self) -> Any:
        return models.BinaryField(**self.deconstruct()[3])

    def _value(self, job: Any) -> Any:
        if (job.outcome or job.state) != State.SUCCEEDED:
            return None
        return outcomes.value_of(bytes(getattr(job, self.attname) or b""))

    def _store(self, job: Any, stored: bytes | None) -> None:
        setattr(job, self.attname, stored)
