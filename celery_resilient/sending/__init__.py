"""Ways to start work beyond `delay`."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.result import AsyncResult
from django.db import transaction

from celery_resilient.sending import chunks, in_caller, outbox
from celery_resilient.worker import argument_check


class Starting(Task):
    """The part of `TrackedTask` that starts jobs."""

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        argument_check.wrap(cls, chunks.check_arguments)
        return super().bind(app)

    def at(self, when: datetime, /, *args: Any, **kwargs: Any) -> AsyncResult:
        """Run at `when`, however far away. The job is written in the caller's transaction."""
        if not isinstance(when, datetime):
            raise TypeError(
                f"at() takes a datetime first, not {when!r}. For a wait, add it to timezone.now()."
            )
        if when.utcoffset() is None:
            raise ValueError(
                f"at() needs a datetime with a time zone, because {when} is a different moment on "
                "each machine: use timezone.now() or timezone.make_aware()"
            )
        if not self._uses_ledger:
            return self.apply_async(args, kwargs, eta=when)
        return outbox.send(self, args, kwargs, {"eta": when})

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> AsyncResult | None:
        """`delay`, written in the caller's transaction: both happen or neither."""
        return self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        **options: Any,
    ) -> AsyncResult | None:
        """`apply_async`, written in the caller's transaction. Without the ledger it returns None."""
        options["task_id"] = task_id
        if self._uses_ledger:
            return outbox.send(self, args, kwargs, options)
        transaction.on_commit(partial(self.apply_async, args, kwargs, **options))
        return None

    def now(self, /, *args: Any, **kwargs: Any) -> AsyncResult:
        """Try up to three times here, and then go to the background. The result is ready if a try succeeded.

        An error that would have made a dead letter is raised instead.
        """
        if self._uses_ledger:
            return in_caller.run(self, args, kwargs)
        result = self.apply(args, kwargs, throw=False)
        result.maybe_throw()
        return result

    def chunks(self, it: Iterable[Sequence[Any]], n: int) -> Any:
        """Celery's `chunks`, with each chunk a job of this task that resumes from the item that failed."""
        return chunks.Chunks(self.s(), it, n, app=self.app) if self.is_tracked else super().chunks(it, n)

    def retry(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        return super().retry(*chunks.retried(self, args, kwargs), *more, **options)

    def replace(self, sig: Any) -> Any:
        chunks.refuse_within(self, "replace() would drop the chunk's other items")
        return super().replace(sig)

    @property
    def _uses_ledger(self) -> bool:
        return bool(self.is_tracked and not self.app.conf.task_always_eager)
