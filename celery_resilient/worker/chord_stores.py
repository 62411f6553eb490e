"""What each kind of result backend knows of a chord."""

import json
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from celery.result import GroupResult, allow_join_result, result_from_tuple
from django.apps import apps
from django.db import router, transaction


class Standing(Enum):
    """Why a chord's body cannot be sent now."""

    PENDING = auto()
    """Members are still to return or to be replayed, and the last of them sends it."""
    GONE = auto()


Members = list[Any] | Standing


class StoredResults:
    """A backend that counts returns, or polls, and then reads each member's own result."""

    def __init__(self, backend: Any, group_id: str) -> None:
        self.backend, self.group_id = backend, group_id

    def transaction(self) -> tuple[str | None, AbstractContextManager[object]]:
        """The alias and the transaction in which a member is counted, if the backend has them."""
        return None, nullcontext()

    def roll(self) -> str:
        """What the backend forgets when the chord fails, and a replay will need."""
        group = GroupResult.restore(self.group_id, backend=self.backend)
        return json.dumps(group and [member.as_tuple() for member in group])

    def has_started(self) -> bool:
        return False

    def has_expired(self) -> bool:
        return False

    def lacks(self, task_id: str) -> bool:
        """Whether a member that we noted as counted is missing from the count."""
        return False

    def unsent(self) -> Members:
        """The results of a chord whose last member was counted by a process that then died."""
        return Standing.PENDING

    def amend(self, request: Any, result: object, roll: str) -> Members:
        """Put a replay's result in place of the member's failure, and return all the results."""
        if not (members := json.loads(roll)):
            body_failed = self.backend.get_state(request.chord["options"].get("task_id")) == states.FAILURE
            return Standing.GONE if body_failed else Standing.PENDING
        if self._is_counting():
            return Standing.PENDING
        return self._join(
            GroupResult(self.group_id, [result_from_tuple(each, self.backend.app) for each in members])
        )

    def _is_counting(self) -> bool:
        return GroupResult.restore(self.group_id, backend=self.backend) is not None

    def _join(self, group: GroupResult) -> Members:
        if group.successful():
            with allow_join_result():
                return list(group.join())
        return Standing.GONE if states.PENDING in _states(group) else Standing.PENDING


class DjangoResults(StoredResults):
    """django-celery-results counts returns, not ids, and deletes its counter at zero."""

    def __init__(self, backend: Any, group_id: str) -> None:
        super().__init__(backend, group_id)
        model = apps.get_model("django_celery_results", "ChordCounter")
        self._alias = router.db_for_write(model)
        self._counter = model._default_manager.using(self._alias).filter(group_id=group_id)

    def transaction(self) -> tuple[str | None, AbstractContextManager[object]]:
        return self._alias, transaction.atomic(self._alias)

    def roll(self) -> str:
        return self._counter.values_list("sub_tasks", flat=True).first() or "null"

    def has_started(self) -> bool:
        return bool(self._counter.exists())

    def _is_counting(self) -> bool:
        return bool(self._counter.select_for_update().first())


class RedisResults(StoredResults):
    """Redis keeps each member's first result, beside the chord's size, until they expire."""

    def roll(self) -> str:
        size, added = self.backend.client.mget(self._key(".s"), self._key(".t"))
        return str(int(size) + int(added or 0)) if size else "0"

    def has_expired(self) -> bool:
        return not self.backend.client.exists(self._key(".s"))

    def lacks(self, task_id: str) -> bool:
        return task_id not in self._returns() and not self.has_expired()

    def unsent(self) -> Members:
        return self._results(int(self.roll()))

    def amend(self, request: Any, result: object, roll: str) -> Members:
        if not (earlier := self._returns().get(request.id)):
            return Standing.GONE
        backend, key = self.backend, self._key(".j")
        entry = backend.encode([1, request.id, states.SUCCESS, backend.encode_result(result, states.SUCCESS)])
        with backend.client.pipeline() as atomic:
            if backend._chord_zset:
                place = "+inf" if request.group_index is None else request.group_index
                atomic.zrem(key, earlier[0]).zadd(key, {entry: place})
            else:
                atomic.rpush(key, entry).lrem(key, 1, earlier[0])
            atomic.execute()
        return self._results(int(self.roll()) or int(roll))

    def _results(self, size: int) -> Members:
        returns = self._returns().values()
        if not size or len(returns) < size or any(state != states.SUCCESS for _, state, _ in returns):
            return Standing.PENDING
        nested = GroupResult.restore(self.group_id, backend=self.backend)
        return self._join(nested) if nested is not None else [value for *_, value in returns]

    def _returns(self) -> dict[str, tuple[bytes, str, Any]]:
        client = self.backend.client
        entries = (client.zrange if self.backend._chord_zset else client.lrange)(self._key(".j"), 0, -1)
        decoded = ((entry, self.backend.decode(entry)) for entry in entries)
        return {task_id: (entry, state, value) for entry, (_, task_id, state, value) in decoded}

    def _key(self, suffix: str) -> Any:
        return self.backend.get_key_for_group(self.group_id, suffix)


def store_of(backend: Any, group_id: str) -> StoredResults:
    if isinstance(backend, RedisBackend):
        return RedisResults(backend, group_id)
    is_django = any(
        cls.__module__ == "django_celery_results.backends.database" for cls in type(backend).__mro__
    )
    return (DjangoResults if is_django else StoredResults)(backend, group_id)


def _states(result: Any) -> set[str]:
    return set().union(*map(_states, result.results)) if isinstance(result, GroupResult) else {result.state}
