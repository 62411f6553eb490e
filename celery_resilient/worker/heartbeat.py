"""The worker's lease, renewed from a real OS thread so that no busy greenlet can starve it."""

import sys
import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_resilient.ledger import LedgerAway, ledger
from celery_resilient.worker.threads import contained

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

BEATS_A_LEASE = 5


class Heartbeat:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._steady_since: float | None = None
        self._last = 0.0
        self._stop = _unpatched("_thread", "allocate_lock")()
        self._stop.acquire()
        self._beating = False

    @property
    def may_judge(self) -> bool:
        """Whether the database has answered for a whole lease, so that every live worker could report."""
        since, lease = self._steady_since, self._node.lease
        return since is not None and self._last - since >= lease and time.monotonic() - self._last < lease / 2

    def start(self) -> None:
        self._beating = True
        _unpatched("_thread", "start_new_thread")(self._run, ())
        self._wait_until(lambda: self._last > 0)

    def stop(self) -> None:
        self._stop.release()
        self._wait_until(lambda: not self._beating)

    def _wait_until(self, condition: Any) -> None:
        give_up = time.monotonic() + 2
        while not condition() and time.monotonic() < give_up:
            time.sleep(0.01)

    def _run(self) -> None:
        while not self._stop.acquire(timeout=contained(self._beat)):
            pass
        self._beating = False

    def _beat(self) -> float:
        node = self._node
        try:
            ledger().fleet.beat(node.id, node.app_name, node.hostname, node.slots)
        except LedgerAway:
            self._steady_since = None
            raise
        now = time.monotonic()
        if self._steady_since is None or now - self._last > node.lease / 2:
            self._steady_since = now
        self._last = now
        return node.lease / BEATS_A_LEASE


def _unpatched(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(import_module(module), name)
