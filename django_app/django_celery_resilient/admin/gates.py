"""Pauses and breakers."""

from typing import Any

from django import forms
from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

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
from django_celery_resilient.models import Pause
from django_celery_resilient.operations import gates
from django_celery_resilient.queries import overview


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
                pause = gates.pause(actor=actor(request), **_filled(form))
                messages.success(request, _("Paused %s.") % pause)
                self._warn_of_unknown_names(request, pause)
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

    @staticmethod
    def _warn_of_unknown_names(request: HttpRequest, pause: Pause) -> None:
        """A name that nobody knows may be a slip, or a task that is about to be deployed."""
        for name, known in zip((pause.policy, pause.task_name), overview.names(), strict=True):
            if name and name not in known:
                doubt = _("No job or policy is known by “%s”, so this pause may hold nothing.") % name
                messages.warning(request, f"{doubt} {did_you_mean(name, known)}")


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
        circuits = overview.with_held(pages)
        return self.render(request, "circuits", form=form, circuits=circuits, pages=pages, live=3)

    def reset(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if gates.reset(self.get_queryset(request).filter(pk=object_id), actor=actor(request)):
            messages.success(request, _("The breaker is reset. Its jobs are released slowly at first."))
        else:
            messages.warning(request, _("That breaker was no longer open."))
        return self.redirect("circuit_changelist")


def _filled(form: forms.Form) -> dict[str, Any]:
    return {name: value for name, value in form.cleaned_data.items() if value}
