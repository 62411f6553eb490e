"""Confirming a bulk action with its exact count, then doing it, or leaving it to a batch."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.formats import number_format
from django.utils.translation import gettext as _

from django_celery_resilient import times
from django_celery_resilient.admin.base import READ, WRITE, Pages, Route, actor, may, posted
from django_celery_resilient.admin.bulk_actions import BulkAction
from django_celery_resilient.admin.listing import given, in_words
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.ledger.lanes import BATCH
from django_celery_resilient.models import ReplayBatch
from django_celery_resilient.operations import batches, letters
from django_celery_resilient.queries.fields import Moment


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
        # What is confirmed is what was counted: "2h" is pinned, and rows that come later are left out.
        stored = filters.stored()
        form = bulk_action.form(posted(request))
        as_of = _as_of(form)
        count = batches.matching(stored, bulk_action.action, as_of).count()
        if form.is_valid():
            return self._execute(request, bulk_action, stored, as_of, form.cleaned_data, count)
        replaying = bulk_action.action == ReplayBatch.Action.REPLAY
        return self.render(
            request,
            "confirm",
            _counted(bulk_action.question, count) if count else bulk_action.verb,
            bulk_action=bulk_action,
            form=form,
            count=count,
            scope=in_words(filters),
            in_batch=_needs_batch(bulk_action, stored, count),
            cautions=letters.cautions(filters.apply().using(write_alias())) if replaying else None,
            action=self.url(bulk_action.route, query=stored | _list_of(request)),
            back=self._back(request, bulk_action, stored),
        )

    def _route(self, bulk_action: BulkAction) -> Route:
        view = partial(self.confirm, bulk_action=bulk_action)
        return Route(f"{bulk_action.action}/", bulk_action.action, view, [bulk_action.needs], READ + WRITE)

    def _execute(
        self,
        request: HttpRequest,
        bulk_action: BulkAction,
        filters: Mapping[str, str],
        as_of: datetime | None,
        options: Mapping[str, Any],
        count: int,
    ) -> HttpResponse:
        options = {"actor": actor(request), **options}
        if _needs_batch(bulk_action, filters, count):
            batch = batches.start(filters, action=bulk_action.action, as_of=as_of, **options)
            return self.redirect("replaybatch_change", batch.pk)
        rows = batches.matching(filters, bulk_action.action, as_of)
        if done := batches.OPERATIONS[bulk_action.action].run(rows, **options):
            messages.success(request, _counted(bulk_action.report, done))
        else:
            messages.warning(request, bulk_action.nothing)
        return HttpResponseRedirect(self._back(request, bulk_action, filters))

    def _back(self, request: HttpRequest, bulk_action: BulkAction, filters: Mapping[str, str]) -> str:
        """The page that the person came from."""
        if "list" in request.GET:
            filters = dict(parse_qsl(request.GET["list"]))
        elif "," not in filters.get("ids", ","):
            return self.url(f"{bulk_action.model}_change", filters["ids"])
        return self.url(f"{bulk_action.model}_changelist", query=filters)


def _as_of(form: forms.Form) -> datetime | None:
    """Have the form carry the time of its count, and take that time out again once it is posted."""
    form.fields["as_of"] = Moment(required=True, widget=forms.HiddenInput, initial=times.now().isoformat())
    if not form.is_bound or form.has_error("as_of"):
        return None
    as_of: datetime = form.cleaned_data.pop("as_of")
    return as_of


def _list_of(request: HttpRequest) -> dict[str, str]:
    """The filters of the list in which rows were ticked, which matter only for the way back."""
    return {"list": request.GET["list"]} if "list" in request.GET else {}


def _needs_batch(bulk_action: BulkAction, filters: Mapping[str, str], count: int) -> bool:
    """Many rows need a batch. So does any replay chosen by filters, because a batch tries canaries first."""
    unseen = bulk_action.action == ReplayBatch.Action.REPLAY and "ids" not in filters
    return count > BATCH or (unseen and count > 0)


def _counted(text: Any, count: int) -> str:
    return str(text % {"n": count, "count": number_format(count, force_grouping=True)})
