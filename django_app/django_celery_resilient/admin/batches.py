"""Batches: their progress, and their stop button."""

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from django_celery_resilient.admin.base import WRITE, Pages, Route, actor, may
from django_celery_resilient.admin.bulk_actions import JOB_ACTIONS, LETTER_ACTIONS
from django_celery_resilient.admin.listing import PAGE, in_words
from django_celery_resilient.models import DeadLetter
from django_celery_resilient.operations import batches
from django_celery_resilient.queries import overview

_BULK_ACTIONS = {bulk_action.action: bulk_action for bulk_action in (*LETTER_ACTIONS, *JOB_ACTIONS)}


class BatchAdmin(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("<int:object_id>/change/", "change", self.detail),
            # Stopping takes the permission that starting took, which depends on the batch.
            Route("<int:object_id>/stop/", "stop", self.stop, methods=WRITE),
        ]

    def index(self, request: HttpRequest) -> HttpResponse:
        pages = Paginator(self.get_queryset(request), PAGE).get_page(request.GET.get("page"))
        return self.render(request, "batches", batches=pages, pages=pages, live=5)

    def detail(self, request: HttpRequest, object_id: int) -> HttpResponse:
        batch = self.find(request, object_id)
        bulk_action, letters = _BULK_ACTIONS[batch.action], DeadLetter.objects.using(batch._state.db)
        return self.render(
            request,
            "batch",
            str(batch),
            batch=batch,
            scope=in_words(batches.OPERATIONS[batch.action].filters(batch.filters)),
            rows=self.url(f"{bulk_action.model}_changelist", query=batch.filters),
            canaries=letters.filter(pk__in=batch.canaries).defer("traceback", "original").order_by("pk"),
            may_stop=may(request, bulk_action.needs),
            no_workers=batch.is_active and not overview.live_workers(),
            live=1 if batch.is_active else None,
        )

    def stop(self, request: HttpRequest, object_id: int) -> HttpResponse:
        batch = self.find(request, object_id)
        if not may(request, _BULK_ACTIONS[batch.action].needs):
            raise PermissionDenied
        if not batches.stop(batch, actor=actor(request)):
            messages.warning(request, _("That batch was already over."))
        return self.redirect("replaybatch_change", batch.pk)
