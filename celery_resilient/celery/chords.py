"""A chord counts each member once, and sends its body even after a replay or a loss of the backend's data.

The result backend counts every member, as in Celery, and as a rule sends the body. The ledger keeps a copy of
each tracked member's result. If it comes to have them all, the backend has not sent the body, and it does.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from celery import Signature, states
from celery.app.task import Context
from celery.exceptions import ChordError
from kombu.exceptions import EncodeError

from celery_resilient.celery import chord_sizes
from celery_resilient.celery.chord_body import Body
from celery_resilient.celery.chord_stores import NoResults, Results, StoredResults, store_of
from celery_resilient.core.chords import ChordMember, ChordReturn
from celery_resilient.core.records import Outcome
from celery_resilient.core.states import State
from celery_resilient.execution import outcomes
from celery_resilient.execution.claimed import ClaimedContext
from celery_resilient.outages import retry_until_available

_SURELY_SIZED = 60
"""Seconds after which a chord whose members are still being sent has had its size set."""
_BACKEND_FAULTS = ("Join error", "Cannot restore group", "GroupResult")
"""How Celery's message begins when it fails a chord because it could not read the backend."""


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


def fail_outer_chord_too(
    context: ClaimedContext, fail: Callable[..., Any], callback: Signature, exc: BaseException | None = None
) -> Any:
    """Stands in for `chord_error_from_stack`, which leaves a chord around the failed one waiting for ever."""
    if getattr(callback, "ledger_has_results", False) and str(exc).startswith(_BACKEND_FAULTS):
        return None
    info = fail(callback, exc)
    rest = callback.options.get("chain")  # Its last link comes first.
    options = rest[0]["options"] if rest else callback.options
    if context.attempt.ending and exc and options.get("chord"):
        place = {"chord": options["chord"], "group": options.get("group_id")}
        for last in chord_sizes.last_tasks(rest[0] if rest else callback, context.task.app):
            request = Context(place, id=last.id, group_index=options.get("group_index"))
            context.task.backend.mark_as_failure(last.id, exc, request=request)
    return info


class Member:
    """One member's return to its chord."""

    def __init__(self, context: ClaimedContext, request: Any, state: str, result: object) -> None:
        self._context, self._request, self._result = context, request, result
        self._succeeded = state == states.SUCCESS
        self._store: StoredResults = store_of(context.task.backend, request.group)
        self._size = chord_sizes.size_of(request.chord, request.group)
        self._member = ChordMember(request.group, request.id, context.job.id)
        self._body = Body(context, request)
        self._body.signature.ledger_has_results = bool(self._size and not self._size.is_nested)

    def report(self, count: Callable[[Any], object]) -> None:
        context = self._context
        with context.sending_successors_of((self._request.group, context.job.id, context.job.replays)):
            results = self._count_in_backend(count)
            if self._size and not (self._body.sent or isinstance(results, list)):
                results = self._count_in_ledger(self._size, results)
            self._settle(results)
        if self._body.sent:
            retry_until_available(context.ledger.chords.close, self._request.group)

    def _count_in_backend(self, count: Callable[[Any], object]) -> Results:
        ledger, request, store = self._context.ledger, self._request, self._store
        header = None if self._succeeded else store.header()
        joined = ledger.storage.joined() if store.alias == ledger.storage.alias() else nullcontext()
        with store.transaction(), joined:
            noted, failed_with = retry_until_available(ledger.chords.note, self._member, header)
            if noted and not store.lacks(request.id):
                # It is a replay, or its process died after the count and perhaps before the body was sent.
                if failed_with is not None and self._succeeded:
                    store.amend(request, self._result)
                return store.results(failed_with, self._body.id)
            if (failed_with is not None or (not noted and self._is_late())) and store.has_expired():
                return NoResults.LOST
            return self._count(count)

    def _count(self, count: Callable[[Any], object]) -> NoResults:
        request = copy.copy(self._request)
        request.chord = self._body.signature
        header = self._store.count(lambda: count(request))
        is_lost = header and not self._body.sent and self._store.results(header, None) is NoResults.LOST
        return NoResults.LOST if is_lost else NoResults.PENDING

    def _count_in_ledger(self, size: chord_sizes.Size, by_backend: NoResults) -> Results:
        """Keep a copy of the result. This follows the backend's count, so that only one sends the body."""
        task = self._context.task
        value = outcomes.of_result(task, self._result, needed=False).value if self._succeeded else None
        own = ChordReturn(self._request.id, self._request.group_index, value)
        returns = retry_until_available(self._context.ledger.chords.record, self._member, own, size.members)
        if returns is None:
            return NoResults.PENDING if by_backend is NoResults.LOST else by_backend
        if any(each.value is None for each in returns):
            return NoResults.PENDING if self._is_being_polled() else NoResults.FAILED
        try:
            values = [outcomes.repeat(task, Outcome(State.SUCCEEDED, each.value or b"")) for each in returns]
        except EncodeError:  # One was too large for the ledger.
            return NoResults.PENDING if self._is_being_polled() else NoResults.LOST
        if self._is_being_polled():
            self._store.restore({each.task_id: value for each, value in zip(returns, values, strict=True)})
            return NoResults.PENDING
        return NoResults.LOST if size.is_nested else values

    def _is_being_polled(self) -> bool:
        """Whether Celery's `chord_unlock` task will yet send or fail the body."""
        return self._store.is_polled and self._body.state() != states.FAILURE

    def _is_late(self) -> bool:
        """Whether a chord without a size has expired, as opposed to being still on its way out."""
        job, expires = self._context.job, self._store.backend.expires
        age = self._context.now() - (job.progress.started_at or self._context.now())
        return bool(job.resumed and expires and (job.replays or age > min(expires, _SURELY_SIZED)))

    def _settle(self, results: Results) -> None:
        if isinstance(results, list):
            self._body.send(results)
        elif results is NoResults.LOST:
            error = ChordError(f"the results of the other members of chord {self._request.group} are gone")
            if self._succeeded:
                self._body.dead_letter(error)
            self._body.fail(error)
        elif results is NoResults.FAILED:
            self._body.fail(ChordError(f"a member of chord {self._request.group} has failed"))
