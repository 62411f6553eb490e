"""What each kind of result backend knows of a chord."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple

from celery import states
from celery.backends.base import Backend, BaseKeyValueStoreBackend
from celery.result import GroupResult, allow_join_result, result_from_tuple
from django.apps import apps
from django.db import router, transaction


class NoResults(Enum):
    """Why a chord's body cannot be sent now."""

    PENDING = auto()
    """Members are still to return, and the last of them settles the chord."""
    FAILED = auto()
    """All have returned, and one has failed. Its replay can still send the body."""
    LOST = auto()
    """The backend no longer has the results."""


Results = list[Any] | NoResults


class StoredResults:
    """A backend that counts returns, or polls, and then reads each member's own result."""

    alias: str | None = None
    """The Django database that holds the count, if one does."""

    def __init__(self, backend: Any, group_id: str) -> None:
        self.backend, self.group_id = backend, group_id

    @property
    def is_polled(self) -> bool:
        """Whether the backend counts nothing, so that Celery's `chord_unlock` task polls the members."""
        counts = type(self.backend).on_chord_part_return
        if counts is BaseKeyValueStoreBackend.on_chord_part_return:
            return not self.backend.implements_incr
        return counts is Backend.on_chord_part_return

    def restore(self, results: Mapping[str, object]) -> None:
        """Store again, by task id, those of the members' results that the backend has lost."""
        for task_id, result in results.items():
            if self.backend.get_task_meta(task_id, cache=False)["status"] == states.PENDING:
                self.backend.store_result(task_id, result, states.SUCCESS)

    def transaction(self) -> AbstractContextManager[object]:
        return nullcontext()

    def header(self) -> str:
        """The members or their number, which the backend forgets when the chord fails. Empty if unknown."""
        group = self._saved_group()
        return json.dumps([member.as_tuple() for member in group]) if group else ""

    def has_started(self) -> bool:
        return False

    def has_expired(self) -> bool:
        return False

    def lacks(self, task_id: str) -> bool:
        """Whether a member that the ledger has noted is missing from the count."""
        return False

    def count(self, original: Callable[[], object]) -> str | None:
        """Have Celery count a member. Return the header if it was the last, and Celery may have given up."""
        original()
        return None

    def amend(self, request: Any, result: object) -> None:
        """Put a replay's result in place of the member's failure."""

    def results(self, header: str | None, body_id: str | None) -> Results:
        """What to send the body, without counting anything. `header` is None unless a member has failed."""
        if header is None:
            return NoResults.PENDING
        if not (members := json.loads(header or "null")):
            body_failed = body_id and self.backend.get_state(body_id) == states.FAILURE
            return NoResults.LOST if body_failed else NoResults.PENDING
        if self._is_counting():
            return NoResults.PENDING
        return _join(
            GroupResult(self.group_id, [result_from_tuple(one, self.backend.app) for one in members])
        )

    def _is_counting(self) -> bool:
        return self._saved_group() is not None

    def _saved_group(self) -> GroupResult | None:
        return GroupResult.restore(self.group_id, backend=self.backend)


class DjangoResults(StoredResults):
    """django-celery-results counts returns, not ids, and deletes its counter at zero."""

    def __init__(self, backend: Any, group_id: str) -> None:
        super().__init__(backend, group_id)
        model = apps.get_model("django_celery_results", "ChordCounter")
        self.alias = router.db_for_write(model)
        self._counter = model.objects.using(self.alias).filter(group_id=group_id)

    def transaction(self) -> AbstractContextManager[object]:
        return transaction.atomic(self.alias)

    def header(self) -> str:
        return self._counter.values_list("sub_tasks", flat=True).first() or ""

    def has_started(self) -> bool:
        return bool(self._counter.exists())

    def count(self, original: Callable[[], object]) -> str | None:
        header = self.header() if self._still_to_return() == 1 else None
        original()
        return header

    def _is_counting(self) -> bool:
        return bool(self._still_to_return())

    def _still_to_return(self) -> int:
        return self._counter.select_for_update().values_list("count", flat=True).first() or 0


class _Return(NamedTuple):
    encoded: bytes
    task_id: str
    state: str
    value: Any


class RedisResults(StoredResults):
    """Redis keeps each member's first result, beside the chord's size, until they expire."""

    def __init__(self, backend: Any, group_id: str) -> None:
        super().__init__(backend, group_id)
        self._client, self._is_ordered = backend.client, backend._chord_zset
        self._returns_key, self._size_key, self._added_key, self._copied_size_key = (
            backend.get_key_for_group(group_id, suffix) for suffix in (".j", ".s", ".t", ".resilient")
        )

    def header(self) -> str:
        return str(self._size() or "")

    def has_expired(self) -> bool:
        return not self._size()

    def lacks(self, task_id: str) -> bool:
        return all(each.task_id != task_id for each in self._returns())

    def count(self, original: Callable[[], object]) -> str | None:
        # Celery deletes the size of a chord that fails, and may not have set it when the first member dies.
        if size := self._size():
            self._client.set(self._copied_size_key, size, ex=self._expiry())
        return super().count(original)

    def amend(self, request: Any, result: object) -> None:
        backend, key = self.backend, self._returns_key
        success = backend.encode(
            [1, request.id, states.SUCCESS, backend.encode_result(result, states.SUCCESS)]
        )
        failures = [
            each for each in self._returns() if each.task_id == request.id and each.state != states.SUCCESS
        ]
        for failure in failures[:1]:
            with self._client.pipeline() as atomic:
                if self._is_ordered:
                    place = "+inf" if request.group_index is None else request.group_index
                    atomic.zadd(key, {success: place}).zrem(key, failure.encoded)
                else:
                    atomic.rpush(key, success).lrem(key, 1, failure.encoded)
                atomic.execute()

    def results(self, header: str | None, body_id: str | None) -> Results:
        counting_to, returns = self._size(), self._returns()
        size = counting_to or int(self._client.get(self._copied_size_key) or header or 0)
        if not size or len(returns) < size:
            return NoResults.LOST if header is not None and not counting_to else NoResults.PENDING
        if any(each.state != states.SUCCESS for each in returns):
            return NoResults.FAILED
        nested = self._saved_group()
        return [each.value for each in returns] if nested is None else _join(nested)

    def _size(self) -> int:
        size, added = self._client.mget(self._size_key, self._added_key)
        return int(size) + int(added or 0) if size else 0

    def _expiry(self) -> int | None:
        left = self._client.ttl(self._size_key)
        return max(left, int(self.backend.expires or 0)) if left > 0 else None

    def _returns(self) -> list[_Return]:
        read = self._client.zrange if self._is_ordered else self._client.lrange
        return [_Return(each, *self.backend.decode(each)[1:]) for each in read(self._returns_key, 0, -1)]


# By name, because importing a backend fails in a project without its package.
_STORES: dict[str, type[StoredResults]] = {
    "celery.backends.redis": RedisResults,
    "django_celery_results.backends.database": DjangoResults,
}


def store_of(backend: Any, group_id: str) -> StoredResults:
    known = (_STORES[cls.__module__] for cls in type(backend).__mro__ if cls.__module__ in _STORES)
    return next(known, StoredResults)(backend, group_id)


def _join(group: GroupResult) -> Results:
    found = _states(group)
    if states.PENDING in found:
        return NoResults.LOST
    if found - {states.SUCCESS}:
        return NoResults.FAILED if found <= states.READY_STATES else NoResults.PENDING
    with allow_join_result():
        return list(group.join())


def _states(result: Any) -> set[str]:
    return set().union(*map(_states, result.results)) if isinstance(result, GroupResult) else {result.state}
