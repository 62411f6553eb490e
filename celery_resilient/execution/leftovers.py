"""Ending what a body or step leaves running when it times out: statements, subprocesses and threads."""

import threading
import time
from collections.abc import Callable
from typing import NoReturn, Protocol, TypeVar

from celery_resilient.execution import groups, statements, subprocesses, tracebacks

T = TypeVar("T")

OWN_THREADS = "resilient-"
"""How the names of this package's threads begin."""

_THREADS_END_WITHIN = 0.25


class HardKill(Protocol):
    """Control of a prefork child. It runs one job at a time, so all that starts in it is that job's."""

    tags: subprocesses.Tags
    attempt_tag: int
    """The first tag of the attempt that is running, or 0. The parent reads it if this process dies."""

    def arm(self, seconds: float, step: str) -> None: ...

    def disarm(self) -> None: ...

    def kill_now(self, step: str, stack: str) -> NoReturn: ...


class Leftovers:
    """What one call of a body or step starts. Subprocesses and threads are known only in a prefork child."""

    def __init__(self, child: HardKill | None, step: str) -> None:
        self._child, self._step = child, step
        self._thread = threading.get_ident()
        self._earlier_threads = threading.enumerate() if child else []
        self._first_tag = child.tags.advance() if child else 0
        self._stoppers: list[threading.Thread] = []

    def call(self, function: Callable[[], T]) -> T:
        statements.watch()
        outermost = self._child if statements.owner.get() is None else None
        token = statements.owner.set(self)
        try:
            if outermost:
                outermost.attempt_tag = self._first_tag
            return groups.call(function)
        except SystemExit:
            outermost = None  # The process is being terminated, and its parent needs the tag.
            raise
        finally:
            statements.owner.reset(token)
            if outermost:
                outermost.attempt_tag = 0

    def stop_during(self, interrupt: Callable[[], object]) -> None:
        """Interrupt the call, and in the background stop what it may be blocked on.

        What its `finally` blocks start after the interrupt is left alone until `end`.
        """
        running = self._statements()
        tags = range(self._first_tag, self._child.tags.advance()) if self._child else None
        interrupt()
        if running or tags:
            name = f"{OWN_THREADS}stopper"
            stopper = threading.Thread(target=_stop, args=(running, tags), name=name, daemon=True)
            stopper.start()
            self._stoppers.append(stopper)

    def end(self) -> None:
        """Return once nothing is left. A thread cannot be stopped, so one that runs on ends the process."""
        for stopper in self._stoppers:
            stopper.join()
        self._stop_all()
        statements.discard_connections()
        give_up = time.monotonic() + _THREADS_END_WITHIN
        while self._child and (threads := self._new_threads()):
            if time.monotonic() > give_up:
                self._stop_all()
                # The threads may start more until the exit, and the parent ends that.
                self._child.attempt_tag = self._child.attempt_tag or self._first_tag
                self._child.kill_now(self._step, tracebacks.of_threads(threads))
            time.sleep(0.01)

    def _stop_all(self) -> None:
        _stop(self._statements(), subprocesses.since(self._first_tag) if self._child else None)

    def _statements(self) -> list[statements.Statement]:
        threads = {self._thread, *(thread.ident for thread in self._new_threads())}
        return [each for each in statements.running() if each.owner is self or each.thread in threads]

    def _new_threads(self) -> list[threading.Thread]:
        if not self._child:
            return []
        new = (thread for thread in threading.enumerate() if thread not in self._earlier_threads)
        return [thread for thread in new if not thread.name.startswith(OWN_THREADS)]


def _stop(running: list[statements.Statement], tags: range | None) -> None:
    for statement in running:
        statement.cancel()
    if tags:
        subprocesses.end(tags)
