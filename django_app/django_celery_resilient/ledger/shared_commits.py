"""Letting the threads or greenlets of one process share a commit."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from celery_resilient.ledger import LedgerUnavailable

Item = TypeVar("Item")
Answer = TypeVar("Answer")


@dataclass(slots=True)
class _Call(Generic[Item, Answer]):
    item: Item
    is_over: bool = False
    answer: Answer | None = None


class SharedCommit(Generic[Item, Answer]):
    """While one caller writes, the others gather, and the first of them then writes for them all.

    A caller that is alone waits for nobody.
    """

    def __init__(self, write: Callable[[Sequence[Item]], Sequence[Answer]]) -> None:
        self._write = write
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._gathered: list[_Call[Item, Answer]] = []
        self._is_writing = False

    def __call__(self, item: Item) -> Answer:
        call: _Call[Item, Answer] = _Call(item)
        with self._changed:
            self._gathered.append(call)
            while self._is_writing and not call.is_over:
                self._changed.wait()
            batch: list[_Call[Item, Answer]] = []
            if not call.is_over:
                batch, self._gathered, self._is_writing = self._gathered, [], True
        if batch:
            self._write_for(batch)
        if call.answer is None:
            raise LedgerUnavailable("a commit that was shared with other jobs has failed")
        return call.answer

    def _write_for(self, batch: list[_Call[Item, Answer]]) -> None:
        try:
            for call, answer in zip(batch, self._write([call.item for call in batch]), strict=True):
                call.answer = answer
        finally:
            with self._changed:
                for call in batch:
                    call.is_over = True
                self._is_writing = False
                self._changed.notify_all()
