"""Makes the sends while things die, and repeats each until it returns."""

import threading
import time
import traceback

from django.db import connection

_BACKLOG = 60
_STALL = 5.0


class Producer(threading.Thread):
    def __init__(self, sends, record):
        super().__init__(daemon=True)
        self._sends, self._record = sends, record
        self._unstarted = set()
        self._stopping = threading.Event()
        self.allowed = self.sent = 0.0
        """Shares of all the sends."""
        self.last_error = ""

    def run(self):
        for number, send in enumerate(self._sends, 1):
            self._wait_for_room()
            while not (self._stopping.is_set() or self._try(send)):
                time.sleep(0.1)
            self._unstarted.update(send.jobs)
            self.sent = number / len(self._sends)
        connection.close()

    def stop(self):
        self._stopping.set()
        self.join(10)

    def _wait_for_room(self):
        """Stay a little ahead of the workers, so that every kill meets work in every stage."""
        give_up = time.monotonic() + _STALL
        while self._is_ahead() and not self._stopping.wait(0.01):
            if time.monotonic() > give_up and self._unstarted:
                self._unstarted.pop()  # It may be lost, and must not hold up the rest.
                give_up = time.monotonic() + 0.2

    def _is_ahead(self):
        self._record.refresh()
        self._unstarted = {name for name in self._unstarted if name not in self._record.started}
        return len(self._unstarted) >= _BACKLOG or self.sent > self.allowed

    def _try(self, send):
        if connection.errors_occurred:  # As Django does between requests.
            connection.close_if_unusable_or_obsolete()
        try:
            send.call()
        except Exception:
            self.last_error = traceback.format_exc()
            return False
        return True
