"""The form with which a person sends a signal to a job."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from django_celery_resilient.admin.base import Pages, actor, posted
from django_celery_resilient.models import Job
from django_celery_resilient.operations import signalling
from django_celery_resilient.queries.workflows import awaited_signal


class SignalForm(forms.Form):
    name = forms.CharField(label=_("Signal"), max_length=LONGEST_LABEL, help_text=_("As in step.wait_for."))
    value = forms.CharField(
        label=_("Value"),
        required=False,
        help_text=_("JSON, such as true or 12, or plain text. Blank sends null."),
        widget=forms.Textarea({"rows": 4}),
    )

    def clean_value(self) -> Any:
        try:
            return signalling.typed_value(self.cleaned_data["value"])
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


def send(pages: Pages, request: HttpRequest, job: Job) -> HttpResponse:
    """The caller has checked the permission to send signals."""
    form = SignalForm(posted(request), initial={"name": awaited_signal(job)})
    if form.is_valid():
        name, value = form.cleaned_data["name"], form.cleaned_data["value"]
        try:
            signalling.send(pages.get_queryset(request).filter(pk=job.pk), name, value, actor=actor(request))
        except Job.DoesNotExist:
            form.add_error(None, _("This job has ended, so nothing was sent."))
        except ValueError as error:
            form.add_error(None, str(error))
        else:
            messages.success(request, _("Sent the signal “%s”.") % name)
            return pages.redirect("job_change", job.pk)
    return pages.render(
        request,
        "form",
        _("Send a signal to %s") % job,
        form=form,
        introduction=_("It is kept until a step of the job waits for it. It cannot be taken back."),
        submit=_("Send the signal"),
        back=pages.url("job_change", job.pk),
    )
