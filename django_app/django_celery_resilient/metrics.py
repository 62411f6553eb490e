"""Prometheus gauges for what Flower cannot see. Needs the `metrics` extra."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Count, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from celery_resilient.core import clock
from celery_resilient.core.states import UNFINISHED
from django_celery_resilient import conf, times
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import DeadLetter, Job
from django_celery_resilient.queries import overview, queues

try:
    from prometheus_client import CollectorRegistry, registry
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.exposition import choose_encoder
except ImportError as error:
    raise ImproperlyConfigured("Metrics need `pip install celery-resilient[metrics]`.") from error

_PREFIX = "celery_resilient_"


class Collector(registry.Collector):
    """Reads the ledger at each scrape. Partitions and keys are never labels, since they have no bound."""

    def describe(self) -> list[GaugeMetricFamily]:
        """Describe no metric in advance.

        Without this, registering it would query the database as the project starts.
        """
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        letters = DeadLetter.objects.filter(status=DeadLetter.Status.OPEN)
        yield _counts("open_letters", "Open dead letters.", letters, "policy", "task_name", "reason")
        yield _jobs()
        yield _overdue()
        yield from _queues()
        tripped = overview.tripped()
        yield _counts("breakers", "Breakers that are open or recovering.", tripped, "policy", "state")
        yield _counts("pauses", "Pauses in force.", overview.pauses())
        yield _counts("workers", "Workers whose heartbeats are current.", overview.live_workers())


@never_cache
@require_safe
def view(request: HttpRequest) -> HttpResponse:
    """Serves the gauges only to the bearer of `CELERY_RESILIENT_METRICS_TOKEN`."""
    if not (token := conf.metrics_token()):
        raise Http404("Set CELERY_RESILIENT_METRICS_TOKEN to serve metrics.")
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not constant_time_compare(given.strip(), token):
        return HttpResponse(status=401, headers={"WWW-Authenticate": "Bearer"})
    gauges = CollectorRegistry()
    gauges.register(Collector())
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(gauges), content_type=content_type)


view.login_required = False  # type: ignore[attr-defined]  # The token is the login.


def _counts(name: str, meaning: str, rows: QuerySet[Any], *labels: str) -> GaugeMetricFamily:
    rows = rows.using(write_alias())
    gauge = GaugeMetricFamily(_PREFIX + name, meaning, labels=labels)
    counts = rows.order_by().values_list(*labels).annotate(Count("pk")) if labels else [(rows.count(),)]
    for *values, count in counts:
        gauge.add_metric(values, count)
    return gauge


def _jobs() -> GaugeMetricFamily:
    jobs = Job.objects.using(write_alias()).filter(state__in=UNFINISHED)
    totals: Counter[tuple[str, str]] = Counter()
    for policy, state, count in jobs.order_by().values_list("policy", "state").annotate(Count("pk")):
        totals[policy, overview.GROUP_OF[state]] += count
    gauge = GaugeMetricFamily(f"{_PREFIX}jobs", "Unfinished jobs.", labels=("policy", "state"))
    for labels, count in totals.items():
        gauge.add_metric(labels, count)
    return gauge


def _queues() -> Iterator[GaugeMetricFamily]:
    backlogs = queues.backlogs(write_alias())
    for name, meaning, field in (
        ("runnable_jobs", "Due jobs that a free worker could start.", "runnable"),
        ("blocked_jobs", "Due jobs that wait for a limit or for their turn.", "blocked"),
        ("oldest_runnable_seconds", "How long the oldest runnable job has been due.", "oldest_seconds"),
    ):
        gauge = GaugeMetricFamily(_PREFIX + name, meaning, labels=("queue",))
        for backlog in backlogs:
            gauge.add_metric((backlog.queue,), getattr(backlog, field))
        yield gauge


def _overdue() -> GaugeMetricFamily:
    oldest = overview.overdue().values_list("due_at", flat=True).first()
    age = clock.now() - times.epoch(oldest) if oldest else 0
    meaning = "The longest that a runnable job has waited for a worker."
    return GaugeMetricFamily(f"{_PREFIX}overdue_seconds", meaning, age)
