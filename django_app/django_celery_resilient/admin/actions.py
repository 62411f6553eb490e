"""The record of what people did, from the admin, commands and code alike."""

from django.http import HttpRequest, HttpResponse

from django_celery_resilient.admin.base import Pages, Route
from django_celery_resilient.admin.forms import ActionSearch
from django_celery_resilient.admin.listing import PAGE
from django_celery_resilient.queries.actions import recorded_actions


class ActionAdmin(Pages):
    def routes(self) -> list[Route]:
        return [Route("", "changelist", self.index)]

    def index(self, request: HttpRequest) -> HttpResponse:
        form = ActionSearch(request.GET)
        actions = recorded_actions(form.cleaned_data["by"] or "" if form.is_valid() else "")
        if form.is_valid() and form.cleaned_data["after"]:
            actions = actions.filter(pk__lt=form.cleaned_data["after"])
        # A batch leaves a row for each of its jobs, which would bury everything else.
        if request.GET.get("view") == "fleet":
            actions = actions.filter(job=None)
        found = list(actions[: PAGE + 1])
        older = str(found[PAGE - 1].pk) if len(found) > PAGE else ""
        return self.render(request, "actions", form=form, actions=found[:PAGE], older=older)
