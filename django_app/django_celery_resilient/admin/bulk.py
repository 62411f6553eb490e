"""Confirming a bulk action with its exact count, then doing it, or leaving it to a batch.

The confirmation carries what it counted: the ids if they are few, and always the time of the count. So
rows that come to match while somebody reads it are left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from django import forms
from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.formats import number_format
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_celery_resilient import times
from django_celery_resilient.admin.base import READ, WRITE, Pages, Route, actor, may, posted, reporting_to
from django_celery_resilient.admin.bulk_actions import BulkAction
from django_celery_resilient.admin.listing import given, in_words
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.ledger.session import BATCH
from django_celery_resilient.models import ReplayBatch
from django_celery_resilient.operations import batches, jobs, letters
from django_celery_resilient.queries.attempts import with_last_error
from django_celery_resilient.queries.fields import Ids, Moment
from django_celery_resilient.queries.filters import Filters

Action = ReplayBatch.Action

_EXAMPLES = 10


class Confirmation:
    """A bulk action's form, and the rows that it was opened for."""

    def __init__(self, request: HttpRequest, bulk_action: BulkAction, filters: Filters[Any]) -> None:
        self.action, self.filters = bulk_action.action, filters.stored()
        self.form = form = bulk_action.form(posted(request))
        ids: Any = filters.fields["ids"]
        form.fields["as_of"] = Moment(required=True, widget=forms.HiddenInput)
        form.fields["counted"] = Ids(ids.each, widget=forms.HiddenInput)
        self.options = _cleaned(form)
        self.as_of = self.options.pop("as_of", None) or times.now()
        counted = self.options.pop("counted", None)
        self.rows = batches.matching({"ids": counted} if counted else self.filters, self.action, self.as_of)
        few = counted or list(self.rows.order_by().values_list("pk", flat=True)[: BATCH + 1])
        self.count: int = len(few) if counted or len(few) <= BATCH else self.rows.count()
        form.initial = {
            "as_of": self.as_of.isoformat(),
            "counted": ",".join(map(str, few)) if self.count <= BATCH else "",
        }

    @property
    def needs_batch(self) -> bool:
        """Many rows need one. So does any replay chosen by filters, because a batch tries canaries first."""
        by_filters = self.action == Action.REPLAY and "ids" not in self.filters
        return self.count > BATCH or (by_filters and self.count > 0)

    def examples(self) -> QuerySet[Any]:
        if self.action in (Action.REPLAY, Action.DISCARD):
            return self.rows.defer("traceback", "original").order_by("-died_at")[:_EXAMPLES]
        return with_last_error(self.rows.defer("message", "result").order_by("-updated_at"))[:_EXAMPLES]


class BulkPages(Pages):
    bulk_actions: Sequence[BulkAction]

    def bulk_action_routes(self) -> list[Route]:
        return [self._route(bulk_action) for bulk_action in self.bulk_actions]

    def allowed_bulk_actions(self, request: HttpRequest) -> list[BulkAction]:
        return [bulk_action for bulk_action in self.bulk_actions if may(request, bulk_action.needs)]

    def confirm(self, request: HttpRequest, bulk_action: BulkAction) -> HttpResponse:
        filters = batches.OPERATIONS[bulk_action.action].filters(given(request.GET))
        if not filters.is_valid():
            unticked = filters.data.get("ids") == ""
            messages.error(request, _("Select at least one row.") if unticked else " ".join(filters.problems))
            return HttpResponseRedirect(self._back(request, bulk_action, {}))
        confirmation = Confirmation(request, bulk_action, filters)
        form, count = confirmation.form, confirmation.count
        with reporting_to(form):
            if form.is_valid():
                return self._execute(request, bulk_action, confirmation)
        replaying, cancelling = bulk_action.action == Action.REPLAY, bulk_action.action == Action.CANCEL
        return self.render(
            request,
            "confirm",
            _counted(bulk_action.question, count) if count else bulk_action.verb,
            bulk_action=bulk_action,
            form=form,
            count=count,
            scope=in_words(filters),
            examples=confirmation.examples(),
            in_batch=confirmation.needs_batch,
            cautions=letters.cautions(filters.apply().using(write_alias())) if replaying else None,
            reopened=jobs.replays_among(confirmation.rows) if cancelling else 0,
            action=self.url(bulk_action.route, query=confirmation.filters | _list_of(request)),
            back=self._back(request, bulk_action, confirmation.filters),
        )

    def _route(self, bulk_action: BulkAction) -> Route:
        view = partial(self.confirm, bulk_action=bulk_action)
        return Route(f"{bulk_action.action}/", bulk_action.action, view, [bulk_action.needs], READ + WRITE)

    def _execute(
        self, request: HttpRequest, bulk_action: BulkAction, confirmed: Confirmation
    ) -> HttpResponse:
        action, options = confirmed.action, confirmed.options
        back = HttpResponseRedirect(self._back(request, bulk_action, confirmed.filters))
        warnings = list(_left_alone(confirmed.rows, options)) if action == Action.POSTPONE else []
        if confirmed.needs_batch:
            batch = batches.start(
                confirmed.filters, action=action, as_of=confirmed.as_of, actor=actor(request), **options
            )
            if "replaybatch" in self.viewable(request):
                back = HttpResponseRedirect(self.url("replaybatch_change", batch.pk))
            else:
                messages.success(request, _("The workers are carrying this out as %s.") % batch)
        elif done := batches.OPERATIONS[action].run(confirmed.rows, actor=actor(request), **options):
            messages.success(request, _counted(bulk_action.report, done))
            if done < confirmed.count and not warnings:
                warnings = [_moved_on(confirmed.count - done)]
        elif not warnings:
            warnings = [bulk_action.nothing]
        for warning in warnings:
            messages.warning(request, warning)
        return back

    def _back(self, request: HttpRequest, bulk_action: BulkAction, filters: Mapping[str, str]) -> str:
        """The page that the person came from."""
        if "list" in request.GET:
            filters = dict(parse_qsl(request.GET["list"]))
        elif "," not in filters.get("ids", ","):
            return self.url(f"{bulk_action.model}_change", filters["ids"])
        return self.url(f"{bulk_action.model}_changelist", query=filters)


def _cleaned(form: forms.Form) -> dict[str, Any]:
    """The form's valid values. They include its count even if another field is refused."""
    form.is_valid()
    return dict(form.cleaned_data) if form.is_bound else {}


def _left_alone(rows: QuerySet[Any], options: Mapping[str, Any]) -> Iterator[str]:
    """Why some jobs will not be postponed."""
    later, ending = jobs.not_postponable(rows, jobs.end_of_postponement(**options))
    if later:
        yield ngettext("%d job is already due later.", "%d jobs are already due later.", later) % later
    if ending:
        yield (
            ngettext(
                "%d job is not postponed, because it would expire or pass its deadline.",
                "%d jobs are not postponed, because they would expire or pass their deadlines.",
                ending,
            )
            % ending
        )


def _moved_on(count: int) -> str:
    return (
        ngettext(
            "%d was passed over, because it had moved on or could not be changed.",
            "%d were passed over, because they had moved on or could not be changed.",
            count,
        )
        % count
    )


def _list_of(request: HttpRequest) -> dict[str, str]:
    """The filters of the list in which rows were ticked, which matter only for the way back."""
    return {"list": request.GET["list"]} if "list" in request.GET else {}


def _counted(text: Any, count: int) -> str:
    return str(text % {"n": count, "count": number_format(count, force_grouping=True)})
