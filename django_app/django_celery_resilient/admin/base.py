"""What all our pages share: their URLs, the permissions that guard them, and their common context."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.forms import BaseForm
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.functional import Promise
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.views.decorators.http import require_http_methods

from celery_resilient.core.text import label
from django_celery_resilient.admin import submissions
from django_celery_resilient.ledger.connection import write_alias

APP = "django_celery_resilient"

VIEW = "view_deadletter"
"""Opens every page. A model's own view permission opens only that model's pages."""
PAYLOAD = "view_payload"
REPLAY = "replay_deadletter"
EDIT = "edit_arguments"
DISCARD = "discard_deadletter"
PAUSE = "pause_jobs"
SIGNAL = "signal_job"
TUNE = "change_retrypolicy"

READ, WRITE = ("GET", "HEAD"), ("POST",)


class Route(NamedTuple):
    """A URL. Reaching it takes the permission to view, and all that it `needs` as well."""

    path: str
    name: str
    view: Callable[..., HttpResponse]
    needs: Sequence[str] = ()
    methods: Sequence[str] = READ


def may(request: HttpRequest, *permissions: str) -> bool:
    return request.user.has_perms([f"{APP}.{name}" for name in permissions])


def actor(request: HttpRequest) -> str:
    return label(request.user.get_username())


def posted(request: HttpRequest) -> QueryDict | None:
    """The data to bind a form to. A GET leaves it unbound."""
    return request.POST if request.method == "POST" else None


@contextmanager
def reporting_to(form: BaseForm) -> Iterator[None]:
    """Show an operation's refusal in the form that asked for it."""
    try:
        yield
    except ValidationError as refusal:
        form.add_error(None, refusal)


class _RowMissing(Exception):
    """The row that a URL names does not exist."""


class Pages(admin.ModelAdmin):  # type: ignore[type-arg]
    """A model's pages, which are its `routes` and none of Django's own: ledger rows are never edited."""

    def routes(self) -> list[Route]:
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        return [
            path(route.path, self._guarded(route), name=f"{APP}_{self.opts.model_name}_{route.name}")
            for route in self.routes()
        ]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        # A replica would show the state from before the click.
        return super().get_queryset(request).using(write_alias())

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return may(request, VIEW) or super().has_view_permission(request, obj)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def viewable(self, request: HttpRequest) -> set[str]:
        """The names of the models whose pages this person may open. Links to the others are left out."""
        models = filter(self.admin_site.is_registered, self.opts.app_config.get_models())
        return {
            model.__name__.lower()
            for model in models
            if self.admin_site.get_model_admin(model).has_view_permission(request)
        }

    def find(self, request: HttpRequest, pk: object) -> Any:
        """The row; if it is gone, the request ends at the list, with a message."""
        if (row := self.get_queryset(request).filter(pk=pk).first()) is None:
            raise _RowMissing
        return row

    def url(self, name: str, *args: object, query: Mapping[str, object] | None = None) -> str:
        """One of our URLs on this site, by a name such as "job_changelist"."""
        address = reverse(f"admin:{APP}_{name}", args=args, current_app=self.admin_site.name)
        return f"{address}?{urlencode(query)}" if query else address

    def redirect(self, name: str, *args: object, query: Mapping[str, object] | None = None) -> HttpResponse:
        return HttpResponseRedirect(self.url(name, *args, query=query))

    def render(
        self,
        request: HttpRequest,
        template: str,
        heading: str | Promise = "",
        status: int = 200,
        **context: Any,
    ) -> TemplateResponse:
        """A page without a heading is the model's list."""
        request.current_app = self.admin_site.name
        frame = {
            "opts": self.opts,
            "heading": heading,
            "viewable": self.viewable(request),
            "title": heading or capfirst(self.opts.verbose_name_plural),
        }
        context = self.admin_site.each_context(request) | frame | context
        return TemplateResponse(request, f"{APP}/{template}.html", context, status=status)

    def _guarded(self, route: Route) -> Callable[..., HttpResponse]:
        @require_http_methods(list(route.methods))
        def view(request: HttpRequest, **arguments: Any) -> HttpResponse:
            if not (self.has_view_permission(request) and may(request, *route.needs)):
                raise PermissionDenied
            try:
                return submissions.once(request, partial(route.view, request, **arguments))
            except _RowMissing:
                gone = _("That %s does not exist. It may have been pruned or erased.")
                messages.warning(request, gone % self.opts.verbose_name)
                return self.redirect(f"{self.opts.model_name}_changelist")

        # Operations commit in small parts of their own, which ATOMIC_REQUESTS would turn into one long lock.
        return transaction.non_atomic_requests(write_alias())(self.admin_site.admin_view(view))
