"""The record of what people did, from the admin, commands and code alike."""

from django.http import HttpRequest, HttpResponse

from django_celery_resilient.admin.base import Pages, Route
from django_celery_resilient.admin.forms import Cursor
from django_celery_resilient.admin.listing import PAGE


class ActionAdmin(Pages):
    def routes(self) -> list[Route]:
        return [Route("", "changelist", self.index)]

    def index(self, request: HttpRequest) -> HttpResponse:
        form, actions = Cursor(request.GET), self.get_queryset(request).order_by("-pk")
        if form.is_valid() and form.cleaned_data["after"]:
            actions = actions.filter(pk__lt=form.cleaned_data["after"])
        # A batch leaves a row for each of its jobs, which would bury everything else.
        if request.GET.get("view") == "fleet":
            actions = actions.filter(job=None)
        found = list(actions[: PAGE + 1])
        older = str(found[PAGE - 1].pk) if len(found) > PAGE else ""
        return self.render(request, "actions", actions=found[:PAGE], older=older)
