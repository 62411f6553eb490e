"""Pauses and breakers."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext_lazy

from django_celery_resilient.admin.base import (
    PAUSE,
    READ,
    WRITE,
    Pages,
    Route,
    actor,
    may,
    posted,
    reporting_to,
)
from django_celery_resilient.admin.forms import BreakerSearch, PauseForm
from django_celery_resilient.admin.listing import PAGE, did_you_mean
from django_celery_resilient.operations import gates
from django_celery_resilient.queries import overview

_ENDANGERED = ngettext_lazy(
    "%d job will expire or pass its deadline while this pause holds it, and will not run.",
    "%d jobs will expire or pass their deadlines while this pause holds them, and will not run.",
)


class PauseAdmin(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("add/", "add", self.add, [PAUSE], READ + WRITE),
            Route("<int:object_id>/resume/", "resume", self.resume, [PAUSE], WRITE),
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) and may(request, PAUSE)

    def index(self, request: HttpRequest) -> HttpResponse:
        pages = Paginator(overview.pauses(), PAGE).get_page(request.GET.get("page"))
        return self.render(request, "pauses", pauses=overview.with_held(pages), pages=pages, live=5)

    def add(self, request: HttpRequest) -> HttpResponse:
        form = PauseForm(posted(request), initial=request.GET.dict())
        with reporting_to(form):
            if form.is_valid():
                values = _filled(form)
                if not values.pop("force", False):
                    _require_known_names(form)
                pause = gates.pause(actor=actor(request), **values)
                messages.success(request, _("Paused %s.") % pause)
                if endangered := gates.endangered_by(pause):
                    messages.warning(request, _ENDANGERED % endangered)
                return self.redirect("pause_changelist")
        policies, tasks = overview.names()
        return self.render(
            request,
            "pause",
            _("Pause jobs"),
            form=form,
            policies=policies,
            tasks=tasks,
            submit=_("Pause jobs"),
            back=self.url("pause_changelist"),
        )

    def resume(self, request: HttpRequest, object_id: int) -> HttpResponse:
        if gates.resume(self.get_queryset(request).filter(pk=object_id), actor=actor(request)):
            messages.success(request, _("Resumed. The workers are releasing the held jobs."))
        else:
            messages.warning(request, _("That pause was already over."))
        return self.redirect("pause_changelist")


class CircuitAdmin(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("<slug:object_id>/reset/", "reset", self.reset, [PAUSE], WRITE),
        ]

    def index(self, request: HttpRequest) -> HttpResponse:
        form = BreakerSearch(request.GET)
        wanted = _filled(form) if form.is_valid() else {}
        pages = Paginator(overview.circuits().filter(**wanted), PAGE).get_page(request.GET.get("page"))
        circuits = overview.with_errors(pages)
        return self.render(request, "circuits", form=form, circuits=circuits, pages=pages, live=3)

    def reset(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if gates.reset(self.get_queryset(request).filter(pk=object_id), actor=actor(request)):
            messages.success(request, _("The breaker is reset. Its jobs are released slowly at first."))
        else:
            messages.warning(request, _("That breaker was no longer open."))
        return self.redirect("circuit_changelist")


def _require_known_names(form: PauseForm) -> None:
    """Refuse a pause that would hold nothing, and offer to make it anyway for a task yet to be deployed."""
    scope = {name: form.cleaned_data[name] or "" for name in ("policy", "task_name", "partition")}
    if unknown := gates.unknown_name(**scope):
        form.fields["force"].widget = forms.CheckboxInput()
        problem = _("No code or job is known by “%s”, so this pause would hold nothing.") % unknown.name
        raise ValidationError(f"{problem} {did_you_mean(unknown.name, unknown.known)}")


def _filled(form: forms.Form) -> dict[str, Any]:
    return {name: value for name, value in form.cleaned_data.items() if value}
