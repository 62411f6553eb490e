"""Kills things with SIGKILL, and brings them back as a supervisor would."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.chaos.check import Kill
from tests.support.stack import eventually

WORKERS, CHILDREN = 2, 3
_MOST_EXITS = 50


class Killer:
    def __init__(self, stack, broker, database):
        self._stack, self._servers = stack, {"broker": broker, "database": database}
        self._workers = [self._start_worker(wait=True) for _ in range(WORKERS)]
        self._revivers, self._revivals = ThreadPoolExecutor(len(self._servers)), {}
        self.kills = []
        self.exits = 0
        """Workers that ended without being killed."""

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._revivers.shutdown()

    def strike(self, strike):
        time.sleep(strike.delay)
        if strike.target in self._servers:
            self._kill_server(strike)
        else:
            eventually(lambda: self._kill_process(strike), timeout=120)

    def supervise(self):
        for index, worker in enumerate(self._workers):
            if not worker.alive:
                self.exits += 1
                if self.exits > _MOST_EXITS:
                    raise RuntimeError(f"the workers keep exiting. The last one said:\n{worker.log[-3000:]}")
                self._replace(index)

    def wait_for_servers(self):
        for revival in self._revivals.values():
            revival.result()

    def _kill_server(self, strike):
        if earlier := self._revivals.get(strike.target):
            earlier.result()
        kill = Kill(strike.target, None, time.monotonic())
        self._servers[strike.target].kill()
        self.kills.append(kill)
        self._revivals[strike.target] = self._revivers.submit(self._revive, kill, strike.downtime)

    def _revive(self, kill, downtime):
        time.sleep(downtime)
        self._servers[kill.target].start()
        kill.over = time.monotonic()

    def _kill_process(self, strike):
        """Only a worker that is ready is hit, since one that is still starting has nothing to lose."""
        self.supervise()
        ready = [index for index, worker in enumerate(self._workers) if " ready." in worker.log]
        if not ready:
            return False
        index = ready[strike.pick % len(ready)]
        children = [
            child
            for child in psutil.Process(self._workers[index].pid).children()
            if child.status() != psutil.STATUS_ZOMBIE
        ]
        pid = (
            children[strike.pick % len(children)].pid
            if strike.target == "child"
            else self._workers[index].pid
        )
        kill = Kill(strike.target, pid, time.monotonic())
        (os.kill if strike.target == "child" else os.killpg)(pid, signal.SIGKILL)
        kill.over = time.monotonic()
        self.kills.append(kill)
        if strike.target == "worker":
            self._replace(index)
        return True

    def _replace(self, index):
        self._workers[index].kill()
        self._workers[index] = self._start_worker(wait=False)

    def _start_worker(self, wait):
        return self._stack.start_worker(concurrency=CHILDREN, wait=wait)
