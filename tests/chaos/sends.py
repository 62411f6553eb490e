"""The sends of a run. Each is a function that can be called again after an error, and doubles no job."""

import random
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple
from unittest import mock

import kombu
from celery import chain, chord, group, signals
from django.db import IntegrityError

from celery_resilient.core.identity import HEADER


class Send(NamedTuple):
    call: Callable[[], object]
    jobs: tuple[str, ...] = ()
    """The jobs whose start the producer waits for when it is too far ahead."""


@contextmanager
def sending(app, contender, flows, workloads, *, seed, broker_forgets):
    """Give the sends of the flows, evenly mixed with each of the lists of calls in `workloads`."""
    dice, whole, sends = random.Random(f"sends {seed}"), WholeMessages(app), []
    with ExitStack() as cleanup:
        cleanup.callback(whole.close)
        cleanup.enter_context(_repeatable_backend(type(app.backend)))
        if contender == "resilient" and broker_forgets:
            cleanup.enter_context(_refusing_whole_messages())
        for flow in flows:
            signature = _signature(app, contender, flow)
            # Building messages beforehand sets a chord's size too, which the first kill would then erase.
            if not broker_forgets and (contender == "stock" or dice.random() < 0.5):
                sends += whole.sends(signature)
            else:
                firsts = tuple(job.name for job in flow.jobs if not job.inputs)
                sends.append(Send(SameJobs(signature.apply_async), firsts))
        yield _mixed([sends, *([Send(SameJobs(call)) for call in calls] for calls in workloads)])


class WholeMessages:
    """Sends flows as messages that are built beforehand, as a producer with no ledger would."""

    def __init__(self, app):
        self._app, self._connection = app, None

    def sends(self, signature):
        outbox, send = _Outbox(), self._app.amqp.send_task_message
        # Chains and chords ignore a `producer` that is passed to them.
        with (
            mock.patch("celery_resilient.sending.delay.goes_to_ledger", return_value=False),
            mock.patch.object(
                self._app.amqp, "send_task_message", lambda _, *args, **more: send(outbox, *args, **more)
            ),
        ):
            signature.apply_async()
        return [
            Send(partial(self._publish, body, options), (options["headers"]["id"],))
            for body, options in outbox.messages
        ]

    def close(self):
        if self._connection:
            self._connection.collect()
        self._connection = None

    def _publish(self, body, options):
        self._connection = self._connection or self._app.connection_for_write()
        try:
            self._connection.ensure_connection(max_retries=0).Producer().publish(body, **options)
        except Exception:
            self.close()
            raise


class _Outbox:
    def __init__(self):
        self.messages = []

    def publish(self, body, **options):
        self.messages.append((body, options | {"retry": False}))


class SameJobs:
    """A call of the product's own, whose repeats send jobs with the ids of the first try's."""

    def __init__(self, call):
        self._call, self._job_headers, self._sent = call, [], 0

    def __call__(self):
        self._sent = 0
        signals.before_task_publish.connect(self._keep_job_id)
        try:
            self._call()
        finally:
            signals.before_task_publish.disconnect(self._keep_job_id)

    def _keep_job_id(self, headers, **_kwargs):
        if HEADER in headers:
            if self._sent == len(self._job_headers):
                self._job_headers.append(headers[HEADER])
            headers[HEADER] = self._job_headers[self._sent]
            self._sent += 1


def _signature(app, contender, flow):
    parts = [app.tasks[f"{contender}.{job.task}"].s(job=job).set(task_id=job.name) for job in flow.jobs]
    if flow.shape == "chord":
        last = flow.jobs[-1].name
        return chord(group(parts[:-1], app=app, task_id=f"{last}.group"), parts[-1], app=app, task_id=last)
    return chain(*parts, app=app) if flow.shape == "chain" else parts[0]


def _mixed(lists):
    places = [(index / len(each), send) for each in lists for index, send in enumerate(each)]
    return [send for _, send in sorted(places, key=lambda place: place[0])]


def _repeatable_backend(backend):
    """Subscribe to no result, and let a chord that is sent again keep the counter that it has."""
    apply_chord = backend.apply_chord

    def apply_chord_once(*args, **kwargs):
        with suppress(IntegrityError):
            apply_chord(*args, **kwargs)

    # An `AsyncResult` unsubscribes as it is collected, and would find its Redis gone.
    nothing = dict.fromkeys(("on_task_call", "add_pending_result"), lambda *args, **kwargs: None)
    return mock.patch.multiple(backend, apply_chord=apply_chord_once, **nothing)


def _refusing_whole_messages():
    """While the database is down `delay` publishes its job, which is then only as safe as the broker."""
    publish = kombu.Producer.publish

    def publish_unless_a_job(self, body, **options):
        if HEADER in (options.get("headers") or {}):
            raise ConnectionError("this job would be safe only in a broker that forgets")
        return publish(self, body, **options)

    return mock.patch.object(kombu.Producer, "publish", publish_unless_a_job)
