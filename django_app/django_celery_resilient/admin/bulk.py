"""Confirming a deed with its exact count, then doing it, or leaving it to a batch."""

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
from django_celery_resilient.admin.deeds import Deed
from django_celery_resilient.admin.listing import given, in_words
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.ledger.session import BATCH
from django_celery_resilient.models import ReplayBatch
from django_celery_resilient.operations import batches, letters
from django_celery_resilient.queries.fields import Moment


class BulkPages(Pages):
    deeds: Sequence[Deed]

    def deed_routes(self) -> list[Route]:
        return [self._route(deed) for deed in self.deeds]

    def allowed_deeds(self, request: HttpRequest) -> list[Deed]:
        return [deed for deed in self.deeds if may(request, deed.needs)]

    def confirm(self, request: HttpRequest, deed: Deed) -> HttpResponse:
        filters = batches.OPERATIONS[deed.action].filters(given(request.GET))
        if not filters.is_valid():
            unticked = filters.data.get("ids") == ""
            messages.error(request, _("Select at least one row.") if unticked else " ".join(filters.problems))
            return HttpResponseRedirect(self._back(request, deed, {}))
        # What is confirmed is what was counted: "2h" is pinned, and rows that come later are left out.
        stored = filters.stored()
        form = deed.form(posted(request))
        as_of = _as_of(form)
        count = batches.matching(stored, deed.action, as_of).count()
        if form.is_valid():
            return self._carry_out(request, deed, stored, as_of, form.cleaned_data, count)
        replaying = deed.action == ReplayBatch.Action.REPLAY
        return self.render(
            request,
            "confirm",
            _counted(deed.question, count) if count else deed.verb,
            deed=deed,
            form=form,
            count=count,
            scope=in_words(filters),
            in_batch=_takes_a_batch(deed, stored, count),
            cautions=letters.cautions(filters.apply().using(write_alias())) if replaying else None,
            action=self.url(deed.route, query=stored | _list_of(request)),
            back=self._back(request, deed, stored),
        )

    def _route(self, deed: Deed) -> Route:
        view = partial(self.confirm, deed=deed)
        return Route(f"{deed.action}/", deed.action, view, [deed.needs], READ + WRITE)

    def _carry_out(
        self,
        request: HttpRequest,
        deed: Deed,
        filters: Mapping[str, str],
        as_of: datetime | None,
        options: Mapping[str, Any],
        count: int,
    ) -> HttpResponse:
        options = {"actor": actor(request), **options}
        if _takes_a_batch(deed, filters, count):
            batch = batches.start(filters, action=deed.action, as_of=as_of, **options)
            return self.redirect("replaybatch_change", batch.pk)
        rows = batches.matching(filters, deed.action, as_of)
        if done := batches.OPERATIONS[deed.action].run(rows, **options):
            messages.success(request, _counted(deed.report, done))
        else:
            messages.warning(request, deed.nothing)
        return HttpResponseRedirect(self._back(request, deed, filters))

    def _back(self, request: HttpRequest, deed: Deed, filters: Mapping[str, str]) -> str:
        """The page that the person came from."""
        if "list" in request.GET:
            filters = dict(parse_qsl(request.GET["list"]))
        elif "," not in filters.get("ids", ","):
            return self.url(f"{deed.model}_change", filters["ids"])
        return self.url(f"{deed.model}_changelist", query=filters)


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


def _takes_a_batch(deed: Deed, filters: Mapping[str, str], count: int) -> bool:
    """Letters that nobody picked one by one are worth trying a few of first, however few they are."""
    unseen = deed.action == ReplayBatch.Action.REPLAY and "ids" not in filters
    return count > BATCH or (unseen and count > 0)


def _counted(text: Any, count: int) -> str:
    return str(text % {"n": count, "count": number_format(count, force_grouping=True)})
