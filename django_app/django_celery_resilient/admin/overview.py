"""The page to open first in an incident."""

from collections.abc import Collection
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.decision import Cause
from celery_resilient.core.states import State
from celery_resilient.core.text import label
from django_celery_resilient.admin import charts
from django_celery_resilient.admin.base import Pages, Route
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import Circuit, RetryPolicy
from django_celery_resilient.models.fields import CAUSES, STATES
from django_celery_resilient.queries import flow, overview, queues
from django_celery_resilient.queries.amounts import Amount
from django_celery_resilient.queries.batches import with_outcomes
from django_celery_resilient.queries.filters import NO_POLICY
from django_celery_resilient.queries.overview import STATE_GROUPS, Figures

_MOST_GATES = 10


class Span(NamedTuple):
    label: Any
    minutes: int
    buckets: int
    format: str


SPANS = {
    "1h": Span(_("1 hour"), 60, 60, "H:i"),
    "6h": Span(_("6 hours"), 360, 72, "H:i"),
    "24h": Span(_("24 hours"), 1440, 72, "H:i"),
    "7d": Span(_("7 days"), 10080, 84, "D H:i"),
}

# The chart counts attempts, and a list counts jobs. So these links are apart from the chart's numbers.
_LISTS = (
    (_("succeeded"), "job_changelist", {"state": "succeeded"}),
    (_("had an error"), "job_changelist", {"attempt": "error,retry,crash"}),
    (_("timed out"), "job_changelist", {"attempt": "timeout"}),
    (_("died"), "deadletter_changelist", {"status": "all", "view": "groups"}),
)


class OverviewAdmin(Pages):
    def routes(self) -> list[Route]:
        return [Route("", "changelist", self.index)]

    def index(self, request: HttpRequest) -> HttpResponse:
        figures, pauses = overview.by_policy(), list(overview.pauses())
        workers = list(overview.live_workers())
        ids = dict(RetryPolicy.objects.using(write_alias()).values_list("name", "pk"))
        paused = {pause.policy for pause in pauses if not (pause.task_name or pause.partition)}
        backlogs = flow.largest_backlogs(_MOST_GATES)
        return self.render(
            request,
            "overview",
            tiles=[(state, _filter(state), STATES[state], _sum(figures, state)) for state in STATE_GROUPS],
            dead=_sum(figures, "dead"),
            rows=[_row(name, each, ids.get(name), paused) for name, each in figures.items()],
            overdue=overview.overdue().first(),
            circuits=overview.with_errors(overview.tripped()[:_MOST_GATES]),
            all_circuits=sum(sum(each.breakers.values()) for each in figures.values()),
            limits=[(use, ids.get(use.policy)) for use in flow.uses(backlogs) if use.policy in figures],
            backlogs=backlogs,
            blocking_jobs=flow.blocking_jobs().defer("message").order_by("updated_at")[:_MOST_GATES],
            all_pauses=len(pauses),
            pauses=overview.with_held(pauses[:_MOST_GATES]),
            batches=with_outcomes(overview.active_batches()),
            workers=workers,
            unserved=queues.unserved(write_alias()) if workers else [],
            live=5,
            **self._chart(SPANS.get(request.GET.get("span", ""), SPANS["1h"]), request.GET.get("policy")),
        )

    def _chart(self, span: Span, policy: str | None) -> dict[str, Any]:
        buckets = overview.history(span.minutes, span.buckets, label(policy) if policy else None)
        scope = {"since": f"{span.minutes}m"} | ({"policy": policy} if policy else {})
        legend = [
            (name, title, sum(bucket.counts[name] for bucket in buckets))
            for name, title in reversed(charts.OUTCOMES.items())
        ]
        return {
            "chart": charts.outcomes(buckets),
            "legend": legend,
            "dropped": overview.dropped_duplicates(span.minutes, label(policy) if policy else None),
            "lists": [(title, self.url(page, query=scope | filters)) for title, page, filters in _LISTS],
            "span": span,
            "spans": SPANS,
            "policy": policy,
        }


def _filter(group: State) -> str:
    return ",".join(STATE_GROUPS[group])


def _sum(figures: dict[str, Figures], name: str) -> Amount:
    return sum((getattr(each, name) for each in figures.values()), Amount())


def _row(name: str, figures: Figures, pk: int | None, paused: Collection[str]) -> dict[str, Any]:
    causes = sorted(figures.waiting_for.items(), key=lambda cause: cause[1], reverse=True)
    return {
        "name": name,
        "pk": pk,
        "filter": name or NO_POLICY,
        "amounts": [(_filter(state), getattr(figures, state)) for state in STATE_GROUPS],
        "dead": figures.dead,
        "causes": [(cause, CAUSES[Cause(cause)], amount) for cause, amount in causes],
        "breakers": [(state, Circuit.State(state).label, count) for state, count in figures.breakers.items()],
        "paused": name in paused or "" in paused,
    }
