"""Jobs in every state."""

from functools import partial
from uuid import UUID

from django.http import HttpRequest, HttpResponse

from celery_resilient.core.states import UNFINISHED
from django_celery_resilient.admin import job_detail, signalling
from django_celery_resilient.admin.base import PAYLOAD, READ, SIGNAL, WRITE, Route
from django_celery_resilient.admin.bulk import BulkPages
from django_celery_resilient.admin.bulk_actions import JOB_ACTIONS
from django_celery_resilient.admin.listing import Listing
from django_celery_resilient.queries.filters import JobFilters


class JobAdmin(BulkPages):
    bulk_actions = JOB_ACTIONS

    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("<uuid:object_id>/change/", "change", self.detail),
            Route("<uuid:object_id>/payload/", "payload", partial(self.detail, reveal=True), [PAYLOAD]),
            Route("<uuid:object_id>/signal/", "signal", self.signal, [SIGNAL], (*READ, *WRITE)),
            *self.bulk_action_routes(),
        ]

    def index(self, request: HttpRequest) -> HttpResponse:
        listing = Listing(JobFilters, request.GET, {})
        return self.render(
            request,
            "jobs",
            status=200 if listing.valid else 400,
            listing=listing,
            total=listing.selection.total() if listing.valid else None,
            bulk_actions=self.allowed_bulk_actions(request),
            pending=UNFINISHED,
        )

    def detail(self, request: HttpRequest, object_id: UUID, reveal: bool = False) -> HttpResponse:
        return job_detail.show(self, request, self.find(request, object_id), reveal=reveal)

    def signal(self, request: HttpRequest, object_id: UUID) -> HttpResponse:
        return signalling.send(self, request, self.find(request, object_id))
