"""The forms of the admin's pages."""

from django import forms
from django.utils.translation import gettext_lazy as _

from celery_resilient.execution.describe import LONGEST_MESSAGE
from django_celery_resilient.operations import letters
from django_celery_resilient.queries.fields import Duration, Json, Moment, Name


class NoteForm(forms.Form):
    note = forms.CharField(
        label=_("Note"),
        required=False,
        max_length=LONGEST_MESSAGE,
        help_text=_("Why, for whoever looks later."),
    )


class ReplayForm(forms.Form):
    per_second = forms.FloatField(
        label=_("Jobs per second"),
        required=False,
        min_value=letters.SLOWEST,
        max_value=letters.FASTEST,
        help_text=_("Leave it blank to go as fast as the workers take them."),
    )
    start_over = forms.BooleanField(
        label=_("Start over"),
        required=False,
        help_text=_("Run finished steps again. Otherwise jobs resume after their last finished step."),
    )


class PostponeForm(forms.Form):
    seconds = Duration(
        label=_("Not before"), required=True, help_text=_("How long from now, such as 90s, 30m or 1h 30m.")
    )


class ArgumentsForm(forms.Form):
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
        help_text=_("Such as 2h, 14:30 or 2030-01-31 06:00. Blank: until somebody resumes it."),
    )

    field_order = ["policy", "task_name", "partition", "until", "note"]


class BreakerSearch(forms.Form):
    policy = Name(label=_("Policy"))
    partition = Name(label=_("Partition"))


class Cursor(forms.Form):
    after = forms.IntegerField(required=False)
