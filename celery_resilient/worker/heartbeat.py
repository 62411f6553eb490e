"""The worker's lease, renewed from a real OS thread so that no busy greenlet can starve it."""

import sys
import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_resilient.ledger import ledger
from celery_resilient.worker.threads import contained, wait_until

if TYPE_CHECKING:
    from celery_resilient.worker.node import Node

BEATS_A_LEASE = 5


class Heartbeat:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._steady: tuple[float, float] | None = None
        """The times of the first and the last of the beats that have come without a gap."""
        self._stop = _unpatched("_thread", "allocate_lock")()
        self._stop.acquire()
        self._beating = False

    @property
    def may_judge(self) -> bool:
        """Whether the database has answered for a whole lease, so that every live worker could report."""
        steady, now, lease = self._steady, time.monotonic(), self._node.lease
        return steady is not None and now - steady[0] >= lease and now - steady[1] < lease / 2

    def start(self) -> None:
        self._beating = True
        _unpatched("_thread", "start_new_thread")(self._run, ())
        wait_until(lambda: self._steady, patience=2)

    def stop(self) -> None:
        self._stop.release()
        wait_until(lambda: not self._beating, patience=2)

    def _run(self) -> None:
        interval, pause = self._node.lease / BEATS_A_LEASE, 0.0
        while not self._stop.acquire(timeout=pause):
            if failed := contained(self._beat):
                self._steady = None
            pause = min(failed or interval, interval)
        self._beating = False

    def _beat(self) -> None:
        node = self._node
        ledger().fleet.beat(node.id, node.app_name, node.hostname, node.slots)
        steady, now = self._steady, time.monotonic()
        self._steady = (steady[0] if steady and now - steady[1] < node.lease / 2 else now), now


def _unpatched(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(import_module(module), name)
