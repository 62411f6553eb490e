"""A chord counts each member once, and still sends its body when a dead member is replayed."""

import copy
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from celery import Signature, group, states
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from kombu.exceptions import OperationalError

from celery_resilient import outages
from celery_resilient.celery.chord_stores import Results, Standing, StoredResults, store_of
from celery_resilient.core.decision import Reason
from celery_resilient.execution import describe, unrunnable
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.outages import retry_until_available
from celery_resilient.sending.interception import Interceptor

_SURELY_SIZED = 60
"""Seconds after which a chord whose members are still being sent has had its size set."""
_SEND_AGAIN_AFTER = 2.0


def count_once(
    context: ClaimedContext,
    count: Callable[..., Any],
    request: Any,
    state: str,
    result: object,
    **kwargs: Any,
) -> None:
    """Stands in for the backend's `on_chord_part_return`."""
    if context.attempt.ending and request.group and request.id:
        Member(context, request, state, result).report(lambda own: count(own, state, result, **kwargs))
    else:
        count(request, state, result, **kwargs)


def start_once(
    context: ClaimedContext, start: Callable[..., Any], header: Any, *args: Any, **kwargs: Any
) -> None:
    """Stands in for `apply_chord`. A job that notifies Celery twice may have started the next chord."""
    if not (
        context.attempt.ending
        and isinstance(header, tuple)
        and store_of(context.task.backend, header[0]).has_started()
    ):
        start(header, *args, **kwargs)


class Member:
    """One member's return to its chord."""

    def __init__(self, context: ClaimedContext, request: Any, state: str, result: object) -> None:
        self._context, self._request, self._result = context, request, result
        self._succeeded = state == states.SUCCESS
        self._store: StoredResults = store_of(context.task.backend, request.group)
        self._body = Body(context, request)

    def report(self, count: Callable[[Any], object]) -> None:
        context, request, store = self._context, self._request, self._store
        roll = None if self._succeeded else store.roll()
        joined = (
            context.ledger.storage.joined()
            if store.alias == context.ledger.storage.alias()
            else nullcontext()
        )
        errbacks = context.sending_successors_of((request.group, context.job.id, context.job.replays))
        with store.transaction(), joined, errbacks:
            noted, earlier_roll = retry_until_available(
                context.ledger.chords.note, request.group, request.id, context.job.id, roll
            )
            if noted and not store.lacks(request.id):
                self._settle(self._returned_again(earlier_roll))
            elif (earlier_roll or (not noted and self._is_late())) and store.has_expired():
                self._settle(Standing.GONE)
            else:
                self._count(count)

    def _count(self, count: Callable[[Any], object]) -> None:
        request = copy.copy(self._request)
        request.chord = self._body.signature
        roll = self._store.count(lambda: count(request))
        if roll and not self._body.sent and self._store.results(roll, self._body.id) is Standing.GONE:
            self._settle(Standing.GONE)

    def _returned_again(self, earlier_roll: str | None) -> Results:
        """It is a replay, or its process died after the count and perhaps before the body was sent."""
        if earlier_roll and self._succeeded:
            self._store.amend(self._request, self._result)
        return self._store.results(earlier_roll, self._body.id)

    def _is_late(self) -> bool:
        """Whether a chord without a size has expired, as opposed to being still on its way out."""
        job, expires = self._context.job, self._store.backend.expires
        age = self._context.now() - (job.progress.started_at or self._context.now())
        return bool(job.resumed and expires and (job.replays or age > min(expires, _SURELY_SIZED)))

    def _settle(self, results: Results) -> None:
        if isinstance(results, list):
            self._body.send(results)
        elif results is Standing.GONE:
            error = ChordError(f"the results of the other members of chord {self._request.group} are gone")
            if self._succeeded:
                self._body.dead_letter(error)
            self._body.fail(error)
        elif results is Standing.FAILED:
            self._body.fail(ChordError(f"a member of chord {self._request.group} has failed"))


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
        if self._state() not in states.READY_STATES:
            try:
                raise error
            except ChordError:
                self._context.task.backend.chord_error_from_stack(self.signature, error)

    def dead_letter(self, error: ChordError) -> None:
        """Make it a letter, unless it has been sent. Its results are None: [] would pass for a real list."""
        if self._state() == states.SUCCESS:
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
        """Call it only once every member has been noted, or `round` could change."""
        sending = retry_until_available(self._context.ledger.chords.round, self._group_id)
        return self._context.sending_successors_of((self._group_id, sending))

    def _state(self) -> str:
        return str(self._context.task.backend.get_state(self.id) if self.id else states.PENDING)


def _frozen_unrevoked(freeze: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Celery revokes a failed chord's group, though it was never sent. A replay could then not send it."""
    results = freeze(*args, **kwargs)
    results.revoke = lambda: None
    return results
