"""Policies: what each comes to, its overrides, their preview and their history."""

from contextlib import nullcontext
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.translation import gettext as _

from celery_resilient.policy import DEFAULTS, PolicyError
from django_celery_resilient.admin import charts
from django_celery_resilient.admin.base import (
    READ,
    TUNE,
    WRITE,
    Pages,
    Route,
    actor,
    may,
    posted,
    reporting_to,
)
from django_celery_resilient.admin.policy_form import PolicyForm, spelled, values_of
from django_celery_resilient.admin.schedule import schedule
from django_celery_resilient.ledger.connection import write_alias
from django_celery_resilient.models import PolicyChange, RetryPolicy
from django_celery_resilient.operations import bulk, policies

_CHANGES_A_PAGE = 20
_LISTED = ("max_attempts", "delay", "max_delay", "timeout", "breaker")


class RetryPolicyAdmin(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("add/", "add", self.add, [TUNE], READ + WRITE),
            Route("preview/", "preview", self.preview),
            Route("<int:object_id>/preview/", "preview_one", self.preview),
            Route("<int:object_id>/change/", "change", self.change, methods=READ + WRITE),
            Route("<int:object_id>/revert/<int:change_id>/", "revert", self.revert, [TUNE], WRITE),
            Route("<int:object_id>/delete/", "delete", self.delete, [TUNE], READ + WRITE),
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return may(request, TUNE)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, TUNE)

    def index(self, request: HttpRequest) -> HttpResponse:
        policies.sync()
        return self.render(request, "policies", rows=[_summary(row) for row in self.get_queryset(request)])

    def add(self, request: HttpRequest) -> HttpResponse:
        form = PolicyForm(posted(request))
        with bulk.writing(write_alias()) if form.is_bound else nullcontext():
            if form.is_valid():
                policies.add(form.instance, actor=actor(request))
                return self._saved(request, form.instance)
        return self._page(request, _("Add a retry policy"), form, self.url("retrypolicy_preview"))

    def change(self, request: HttpRequest, object_id: int) -> HttpResponse:
        row = self.find(request, object_id)
        form = PolicyForm(posted(request), instance=row)
        if form.is_bound and not may(request, TUNE):
            raise PermissionDenied
        with reporting_to(form):
            if form.is_valid():
                policies.change(row.name, form.edits(), actor=actor(request), expected=form.seen)
                return self._saved(request, row)
        pages = Paginator(row.changes.all(), _CHANGES_A_PAGE).get_page(request.GET.get("page"))
        history = [(change, _differences(change)) for change in pages]
        preview = self.url("retrypolicy_preview_one", row.pk)
        return self._page(request, row.name, form, preview, row=row, history=history, pages=pages)

    def preview(self, request: HttpRequest, object_id: int | None = None) -> HttpResponse:
        row = self.find(request, object_id) if object_id else RetryPolicy(name="preview")
        return self.render(request, "parts/preview", **_preview(PolicyForm(request.GET, instance=row)))

    def revert(self, request: HttpRequest, object_id: int, change_id: int) -> HttpResponse:
        row = self.find(request, object_id)
        try:
            if policies.revert(get_object_or_404(row.changes, pk=change_id), actor=actor(request)):
                return self._saved(request, row)
            messages.warning(request, _("Those fields already have their earlier values."))
        except ValidationError as refusal:
            messages.error(request, _("That change cannot be reverted: %s") % " ".join(refusal.messages))
        return self.redirect("retrypolicy_change", row.pk)

    def delete(self, request: HttpRequest, object_id: int) -> HttpResponse:
        row = self.find(request, object_id)
        if row.tasks:
            messages.error(request, _("Tasks use this policy. Blank its fields to follow the code."))
            return self.redirect("retrypolicy_change", row.pk)
        if request.method != "POST":
            effect = _("Its overrides and their history go. If the code declares it, it is listed again.")
            return self.render(
                request,
                "form",
                _("Delete the policy “%s”") % row,
                introduction=effect,
                submit=_("Delete"),
                back=self.url("retrypolicy_change", row.pk),
            )
        policies.delete(row, actor=actor(request))
        return self.redirect("retrypolicy_changelist")

    def _page(
        self, request: HttpRequest, heading: str, form: PolicyForm, preview: str, **more: Any
    ) -> HttpResponse:
        editable = may(request, TUNE)
        return self.render(
            request, "policy", heading, editable=editable, preview_url=preview, **_preview(form), **more
        )

    def _saved(self, request: HttpRequest, row: RetryPolicy) -> HttpResponse:
        messages.success(request, _("Saved “%s”. Running workers follow it within two seconds.") % row)
        return self.redirect("retrypolicy_change", row.pk)


def _preview(form: PolicyForm) -> dict[str, Any]:
    if form.errors:
        return {"form": form}
    row = form.instance
    try:
        policy = row.applied_to(row.code_policy() if row.name else DEFAULTS)
    except PolicyError as misfit:  # A deploy can leave saved overrides at odds with the code.
        return {"form": form, "misfit": misfit}
    plan = schedule(policy)
    return {"form": form, "schedule": plan, "chart": charts.waits(plan)}


def _summary(row: RetryPolicy) -> dict[str, Any]:
    overridden = policies.overridden(row)
    summary = {"row": row, "overridden": [_label(name) for name in overridden]}
    try:
        values = values_of(row.applied_to(row.code_policy()))
    except PolicyError as misfit:
        return summary | {"misfit": misfit}
    return summary | {"cells": [(spelled(name, values[name]), name in overridden) for name in _LISTED]}


def _differences(change: PolicyChange) -> list[tuple[Any, str | None, str | None]]:
    """Each changed field's label, then its two values. None follows the code."""
    return [
        (_label(name), _override(name, change.before[name]), _override(name, after))
        for name, after in change.after.items()
    ]


def _override(name: str, value: object) -> str | None:
    return None if value is None else spelled(name, value)


def _label(name: str) -> Any:
    return PolicyForm.base_fields[name].label
