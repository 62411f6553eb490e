"""Batches: their progress and outcomes, and the buttons that stop and continue them."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from django_celery_resilient.admin.base import WRITE, Pages, Route, actor, may
from django_celery_resilient.admin.bulk_actions import JOB_ACTIONS, LETTER_ACTIONS
from django_celery_resilient.admin.listing import PAGE, in_words
from django_celery_resilient.models import DeadLetter, ReplayBatch
from django_celery_resilient.operations import batches
from django_celery_resilient.queries import overview
from django_celery_resilient.queries.batches import with_outcomes
from django_celery_resilient.queries.descriptions import describe_cause

_BULK_ACTIONS = {bulk_action.action: bulk_action for bulk_action in (*LETTER_ACTIONS, *JOB_ACTIONS)}


class BatchAdmin(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("<int:object_id>/change/", "change", self.detail),
            # Stopping and continuing take the permission that starting took, which depends on the batch.
            Route("<int:object_id>/stop/", "stop", self.stop, methods=WRITE),
            Route("<int:object_id>/continue/", "continue", self.resume, methods=WRITE),
        ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return with_outcomes(super().get_queryset(request))

    def index(self, request: HttpRequest) -> HttpResponse:
        pages = Paginator(self.get_queryset(request), PAGE).get_page(request.GET.get("page"))
        return self.render(request, "batches", batches=pages, pages=pages, live=5)

    def detail(self, request: HttpRequest, object_id: int) -> HttpResponse:
        batch = self.find(request, object_id)
        bulk_action, letters = _BULK_ACTIONS[batch.action], DeadLetter.objects.using(batch._state.db)
        held_back = [cause for cause in batch.causes if cause["failure"]]
        return self.render(
            request,
            "batch",
            str(batch),
            batch=batch,
            scope=in_words(batches.OPERATIONS[batch.action].filters(batch.filters)),
            rows=self.url(f"{bulk_action.model}_changelist", query=batch.filters),
            model=bulk_action.model,
            canaries=letters.filter(pk__in=batch.canaries).defer("traceback", "original").order_by("pk"),
            may_stop=may(request, bulk_action.needs),
            no_workers=batch.is_active and not overview.live_workers(),
            held_back=[(cause, describe_cause(cause["kind"])) for cause in held_back[:PAGE]],
            live=1 if batch.is_active or batch.under_way else None,
        )

    def stop(self, request: HttpRequest, object_id: int) -> HttpResponse:
        if not batches.stop(self._find_to_change(request, object_id), actor=actor(request)):
            messages.warning(request, _("That batch was already over."))
        return self.redirect("replaybatch_change", object_id)

    def resume(self, request: HttpRequest, object_id: int) -> HttpResponse:
        try:
            if not batches.resume(self._find_to_change(request, object_id), actor=actor(request)):
                messages.warning(request, _("That batch is not stopped, or has nothing left to do."))
        except ValidationError as refusal:
            messages.error(request, " ".join(refusal.messages))
        return self.redirect("replaybatch_change", object_id)

    def _find_to_change(self, request: HttpRequest, object_id: int) -> ReplayBatch:
        batch: ReplayBatch = self.find(request, object_id)
        if not may(request, _BULK_ACTIONS[batch.action].needs):
            raise PermissionDenied
        return batch
