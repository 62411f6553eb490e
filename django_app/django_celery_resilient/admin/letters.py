"""Dead letters: listed, grouped, replayed, edited and discarded."""

from functools import partial
from urllib.parse import urlencode

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from django_celery_resilient.admin import job_detail
from django_celery_resilient.admin.base import EDIT, PAYLOAD, READ, REPLAY, WRITE, Route, actor, reporting_to
from django_celery_resilient.admin.bulk import BulkPages
from django_celery_resilient.admin.bulk_actions import LETTER_ACTIONS
from django_celery_resilient.admin.forms import ArgumentsForm, HowForm
from django_celery_resilient.admin.listing import Listing
from django_celery_resilient.models import DeadLetter
from django_celery_resilient.operations import letters, payloads
from django_celery_resilient.queries import overview
from django_celery_resilient.queries.filters import LetterFilters
from django_celery_resilient.queries.groups import groups


class DeadLetterAdmin(BulkPages):
    bulk_actions = LETTER_ACTIONS

    def routes(self) -> list[Route]:
        return [
            Route("", "changelist", self.index),
            Route("<int:object_id>/change/", "change", self.detail),
            Route("<int:object_id>/payload/", "payload", partial(self.detail, reveal=True), [PAYLOAD]),
            Route("<int:object_id>/replay/", "replay_one", self.replay, [REPLAY], WRITE),
            Route("<int:object_id>/edit/", "edit", self.edit, [EDIT, PAYLOAD, REPLAY], READ + WRITE),
            *self.bulk_action_routes(),
        ]

    def index(self, request: HttpRequest) -> HttpResponse:
        listing = Listing(LetterFilters, request.GET, {"status": DeadLetter.Status.OPEN.value})
        page = partial(
            self.render,
            request,
            listing=listing,
            bulk_actions=self.allowed_bulk_actions(request),
            batches=[batch for batch in overview.active_batches() if batch.on_letters],
        )
        if not listing.valid:
            return page("letters", status=400)
        total = listing.selection.total()
        if request.GET.get("view") != "groups":
            return page("letters", total=total)
        found, pages = groups(listing.selection, request.GET.get("page"))
        linked = [(group, urlencode(listing.typed | {"kind": group.example.kind})) for group in found]
        return page("letter_groups", total=total, view="groups", groups=linked, pages=pages)

    def detail(self, request: HttpRequest, object_id: int, reveal: bool = False) -> HttpResponse:
        return job_detail.show(self, request, self.find(request, object_id).job, reveal=reveal)

    def replay(self, request: HttpRequest, object_id: int) -> HttpResponse:
        letter, form = self.find(request, object_id), HowForm(request.POST)
        if not form.is_valid():
            raise BadRequest(form.errors.as_text())
        how, step = form.cleaned_data["how"], form.cleaned_data["step"]
        replayed = letters.replay(
            self.get_queryset(request).filter(pk=letter.pk),
            start_over=how == "over",
            from_step=step if how == "step" else None,
            actor=actor(request),
        )
        if replayed:
            messages.success(request, _("The job is being replayed."))
        else:
            refusal = _("Nothing was replayed: the letter is not open, or cannot be replayed so.")
            messages.warning(request, refusal)
        return self.redirect("deadletter_change", letter.pk)

    def edit(self, request: HttpRequest, object_id: int) -> HttpResponse:
        letter = self.find(request, object_id)
        back = self.url("deadletter_change", letter.pk)
        if (arguments := payloads.arguments_of(letter.job)) is None:
            messages.error(
                request,
                _("These arguments cannot be edited: they are erased, are not JSON, or need another key."),
            )
            return HttpResponseRedirect(back)
        if request.method == "POST":
            form = ArgumentsForm(request.POST)
            with reporting_to(form):
                if form.is_valid():
                    args, kwargs = form.cleaned_data["args"], form.cleaned_data["kwargs"]
                    version = form.cleaned_data["version"]
                    letters.edit_arguments(letter, args, kwargs, actor=actor(request), version=version)
                    messages.success(request, _("The job is starting over with the new arguments."))
                    return HttpResponseRedirect(back)
        else:
            job_detail.audit_reveal(request, letter.job)
            args, kwargs = map(job_detail.as_json, arguments)
            form = ArgumentsForm(
                initial={"args": args, "kwargs": kwargs, "version": letter.job.idempotency_key}
            )
        cautions = letters.cautions(self.get_queryset(request).filter(pk=letter.pk))
        heading = _("Edit the arguments of %s") % letter.task_name
        return self.render(
            request, "edit", heading, form=form, back=back, cautions=cautions, submit=_("Save and replay")
        )
