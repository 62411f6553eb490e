"""The forms of the admin's pages."""

from datetime import datetime
from typing import Any

from django import forms
from django.core.validators import MaxValueValidator, MinValueValidator
from django.utils.translation import gettext_lazy as _

from celery_resilient.execution.error_text import LONGEST_MESSAGE
from django_celery_resilient.operations import jobs, letters
from django_celery_resilient.queries.fields import DurationOrMoment, Json, Moment, Name, Number


class NoteForm(forms.Form):
    note = forms.CharField(
        label=_("Note"),
        required=False,
        max_length=LONGEST_MESSAGE,
        help_text=_("Why, for whoever looks later."),
    )


class CancelForm(NoteForm):
    force = forms.BooleanField(
        label=_("By force"), required=False, help_text=_("Run no further step, not even to compensate.")
    )


class ReplayForm(forms.Form):
    per_second = Number(
        label=_("Jobs per second"),
        validators=[MinValueValidator(letters.SLOWEST), MaxValueValidator(letters.FASTEST)],
        help_text=_("Leave it blank to go as fast as the workers take them."),
    )
    start_over = forms.BooleanField(
        label=_("Start over"),
        required=False,
        help_text=_("Run finished steps again. Otherwise jobs resume after their last finished step."),
    )


class PostponeForm(forms.Form):
    seconds = DurationOrMoment(
        label=_("Not before"), required=True, help_text=_("Such as 30m, 1h 30m, 14:30 or tomorrow 06:00.")
    )

    def clean(self) -> dict[str, Any]:
        """Give a time to the operation as `until`, and a duration as `seconds`."""
        data = self.cleaned_data
        if isinstance(data.get("seconds"), datetime):
            data["until"] = data.pop("seconds")
            try:
                jobs.end_of_postponement(until=data["until"])
            except ValueError as error:
                self.add_error("seconds", str(error))
        return data


class ArgumentsForm(forms.Form):
    version = forms.CharField(required=False, widget=forms.HiddenInput)
    args = Json(
        required=True,
        label=_("Positional arguments"),
        help_text=_("A JSON list."),
        widget=forms.Textarea({"rows": 8}),
    )
    kwargs = Json(
        required=True,
        label=_("Keyword arguments"),
        help_text=_("A JSON object."),
        widget=forms.Textarea({"rows": 8}),
    )


class HowForm(forms.Form):
    how = forms.ChoiceField(choices=[(name, name) for name in ("resume", "step", "over")], required=False)
    step = forms.CharField(required=False, strip=False)


class PauseForm(NoteForm):
    policy = Name(
        label=_("Policy"), help_text=_("Blank for any."), widget=forms.TextInput({"list": "policies"})
    )
    task_name = Name(
        label=_("Task"), help_text=_("Blank for any."), widget=forms.TextInput({"list": "tasks"})
    )
    partition = Name(label=_("Partition"), help_text=_("Blank for any."))
    until = Moment(
        label=_("Until"),
        ahead=True,
        help_text=_("Such as 2h, 14:30 or tomorrow 06:00. Blank: until somebody resumes it."),
    )
    force = forms.BooleanField(label=_("Pause it all the same"), required=False, widget=forms.HiddenInput)

    field_order = ["policy", "task_name", "partition", "force", "until", "note"]


class BreakerSearch(forms.Form):
    policy = Name(label=_("Policy"))
    partition = Name(label=_("Partition"))


class ActionSearch(forms.Form):
    by = Name(label=_("By"))
    after = forms.IntegerField(required=False)
