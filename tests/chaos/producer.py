"""Sends the jobs while things die, and repeats each send until the broker accepts it."""

import threading
import time
from unittest import mock

from celery import chain, chord

_BACKLOG = 60
_STALL = 5.0


class Outbox:
    """Stands in for Kombu's producer, so that a send that is repeated is the very same message."""

    def __init__(self):
        self.messages = []

    def publish(self, body, **options):
        self.messages.append((body, options | {"retry": False}))


class Producer(threading.Thread):
    def __init__(self, app, contender, flows, record):
        super().__init__(daemon=True)
        self._app, self._record = app, record
        self._messages = _messages_of(app, contender, flows)
        self._connection = None
        self._unstarted = set()
        self._stopping = threading.Event()
        self.allowed = self.sent = 0.0
        """Shares of all the messages."""

    def run(self):
        for number, (body, options) in enumerate(self._messages, 1):
            self._wait_for_room()
            while not (self._stopping.is_set() or self._publish(body, options)):
                time.sleep(0.1)
            self._unstarted.add(options["headers"]["id"])
            self.sent = number / len(self._messages)
        self._disconnect()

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

    def _publish(self, body, options):
        self._connection = self._connection or self._app.connection_for_write()
        try:
            self._connection.ensure_connection(max_retries=0).Producer().publish(body, **options)
        except Exception:
            self._disconnect()
            return False
        return True

    def _disconnect(self):
        if self._connection:
            self._connection.collect()
        self._connection = None


def _messages_of(app, contender, flows):
    outbox, send = Outbox(), app.amqp.send_task_message
    # Chains and chords ignore a `producer` that is passed to them.
    with mock.patch.object(
        app.amqp, "send_task_message", lambda _, *args, **more: send(outbox, *args, **more)
    ):
        for flow in flows:
            _signature(app, contender, flow).apply_async()
    firsts = [job.name for flow in flows for job in flow.jobs if not job.inputs]
    assert [options["headers"]["id"] for _, options in outbox.messages] == firsts
    return outbox.messages


def _signature(app, contender, flow):
    parts = [app.tasks[f"{contender}.{job.task}"].s(job=job).set(task_id=job.name) for job in flow.jobs]
    if flow.shape == "chord":
        return chord(parts[:-1], parts[-1], app=app)
    return chain(*parts, app=app) if flow.shape == "chain" else parts[0]
