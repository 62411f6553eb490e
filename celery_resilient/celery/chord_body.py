"""Sending a chord's body, failing it, or making it a dead letter."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from celery import Signature, group, states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from kombu.exceptions import OperationalError

from celery_resilient import outages
from celery_resilient.core.decision import Reason
from celery_resilient.execution import describe, unrunnable
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.outages import retry_until_available
from celery_resilient.sending.interception import Interceptor

_SEND_AGAIN_AFTER = 2.0


class Body:
    """A chord's body. It gets the same job id whichever member sends it, and however often."""

    def __init__(self, context: ClaimedContext, request: Any) -> None:
        self._context, self._group_id = context, request.group
        self.signature = maybe_signature(dict(request.chord), app=context.task.app)
        self.signature.delay = self.send  # Backends send the body by this method.
        if isinstance(self.signature, group):
            self.signature.freeze = partial(_frozen_unrevoked, self.signature.freeze)
        self.id: str | None = self.signature.id
        self.sent = False

    def send(self, results: list[Any]) -> None:
        """Wait out the broker. Given an error, the backend would fail the chord and forget its results."""
        while not self.sent:
            try:
                with self._with_stable_ids():
                    self.signature.apply_async((results,))
            except OperationalError as error:
                outages.broker.failed(error)
                time.sleep(_SEND_AGAIN_AFTER)
            else:
                outages.broker.over()
                self.sent = True

    def fail(self, error: ChordError) -> None:
        if self.state() not in states.READY_STATES:
            try:
                raise error
            except ChordError:
                self._context.task.backend.chord_error_from_stack(self.signature, error)

    def dead_letter(self, error: ChordError) -> None:
        """Make it a letter, unless it has been sent. Its results are None: [] would pass for a real list."""
        if self.state() == states.SUCCESS:
            return
        app, interceptor = self._context.task.app, Interceptor()
        with self._with_stable_ids():
            self._as_one_message().apply_async((None,), producer=interceptor)
        [(job_id, message, _)] = interceptor.messages
        new = describe.new_job(app, job_id, message, app.tasks.get(message.headers["task"]), None)
        retry_until_available(unrunnable.store_as_dead_letter, new, Reason.CHORD_BROKEN, error)

    def _as_one_message(self) -> Signature:
        """A body that is a chain, a group or a chord follows a task that only passes the results on."""
        if not self.signature.subtask_type:
            return self.signature.clone()
        passes_on = self._context.task.app.tasks["celery.accumulate"].s(index=0)
        return passes_on.set(link=[self.signature], queue=self._context.message.queue)

    def _with_stable_ids(self) -> AbstractContextManager[None]:
        """Call it only once every member has been noted, or `run_id` could change."""
        run_id = retry_until_available(self._context.ledger.chords.run_id, self._group_id)
        return self._context.sending_successors_of((self._group_id, run_id))

    def state(self) -> str:
        return str(self._context.task.backend.get_state(self.id) if self.id else states.PENDING)


def _frozen_unrevoked(freeze: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Freeze a group, and make revoking its results do nothing.

    Celery revokes a failed chord's group, though it was never sent. A replay could then not send it.
    """
    results = freeze(*args, **kwargs)
    results.revoke = lambda: None
    return results
