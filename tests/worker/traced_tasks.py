"""A worker with Sentry and OpenTelemetry switched on. Both report to the journal."""

import sentry_sdk
from celery import shared_task, signals
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from celery_resilient import Policy, ResilientTask
from tests.project.journal import note

TRACED = Policy("traced", max_attempts=3, delays=[0, 0.05])


@shared_task(base=ResilientTask, policy=TRACED)
def flaky(name, failures):
    traces = {"sentry": sentry_sdk.get_traceparent()[:32], "otel": _trace_id(trace.get_current_span())}
    if note(name, **traces) <= failures:
        raise ConnectionError(name)


@shared_task(base=ResilientTask)
def sends(name, failures):
    """Stands for a web request: it starts the traces that the job must carry on."""
    note(f"{name} sender", sentry=sentry_sdk.get_traceparent()[:32], otel=_trace_id(trace.get_current_span()))
    flaky.delay(name, failures)


def _trace_id(span):
    return span.get_span_context().trace_id


class SentryJournal(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            error = event.get("exception", {}).get("values", [{}])[-1]
            frames = [frame["function"] for frame in error.get("stacktrace", {}).get("frames", ())]
            note("sentry", type=error.get("type"), value=error.get("value"), frames=frames)


class SpanJournal(SpanExporter):
    def export(self, spans):
        for span in spans:
            fields = {"state": span.attributes.get("celery.state"), "ok": span.status.is_ok}
            note(f"{span.name} {_trace_id(span)}", why=span.attributes.get("celery.retry.reason"), **fields)


@signals.celeryd_init.connect
def _switch_on(conf, **_):
    if __name__ in conf.include:
        # With a transport of its own and no DSN, Sentry has no address to send anything to.
        sentry_sdk.init(
            transport=SentryJournal(),
            traces_sample_rate=1,
            integrations=[CeleryIntegration()],
            auto_enabling_integrations=False,
        )
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(SpanJournal()))
        CeleryInstrumentor().instrument(tracer_provider=provider)
