"""The bulk actions on letters and jobs, each with its permission, form and texts."""

from typing import Any, NamedTuple

from django import forms
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from django_celery_resilient.admin.base import DISCARD, REPLAY
from django_celery_resilient.admin.forms import CancelForm, NoteForm, PostponeForm, ReplayForm


class BulkAction(NamedTuple):
    """`action` is a batch's. The counted texts take `n`, and `count` as it is shown."""

    model: str
    action: str
    needs: str
    form: type[forms.Form]
    verb: Any
    verb_for_all: Any
    question: Any
    effect: Any
    report: Any
    nothing: Any
    final: bool = False

    @property
    def route(self) -> str:
        return f"{self.model}_{self.action}"


LETTER_ACTIONS = (
    BulkAction(
        "deadletter",
        "replay",
        REPLAY,
        ReplayForm,
        verb=_("Replay"),
        verb_for_all=_("Replay all matching"),
        question=ngettext_lazy("Replay %(count)s dead letter", "Replay %(count)s dead letters", "n"),
        effect=_("Each job gets fresh attempts, with the same task id and idempotency key."),
        report=ngettext_lazy("Replaying %(count)s dead letter.", "Replaying %(count)s dead letters.", "n"),
        nothing=_("No matching letter is open and can be replayed."),
    ),
    BulkAction(
        "deadletter",
        "discard",
        DISCARD,
        NoteForm,
        verb=_("Discard"),
        verb_for_all=_("Discard all matching"),
        question=ngettext_lazy("Discard %(count)s dead letter", "Discard %(count)s dead letters", "n"),
        effect=_("The payloads are erased, so these jobs can never run again. This cannot be undone."),
        report=ngettext_lazy("Discarded %(count)s dead letter.", "Discarded %(count)s dead letters.", "n"),
        nothing=_("No matching letter is open."),
        final=True,
    ),
)

JOB_ACTIONS = (
    BulkAction(
        "job",
        "run_now",
        REPLAY,
        forms.Form,
        verb=_("Run now"),
        verb_for_all=_("Run all matching now"),
        question=ngettext_lazy("Run %(count)s job now", "Run %(count)s jobs now", "n"),
        effect=_("Their waits end. A pause or an open breaker still holds them."),
        report=ngettext_lazy("%(count)s job is due now.", "%(count)s jobs are due now.", "n"),
        nothing=_(
            "No matching job is waiting. To let held jobs go, resume their pause or reset their breaker."
        ),
    ),
    BulkAction(
        "job",
        "postpone",
        REPLAY,
        PostponeForm,
        verb=_("Postpone"),
        verb_for_all=_("Postpone all matching"),
        question=ngettext_lazy("Postpone %(count)s job", "Postpone %(count)s jobs", "n"),
        effect=_(
            "No attempt is spent. A job stays as it is if it is already due later, "
            "or would expire or pass its deadline meanwhile."
        ),
        report=ngettext_lazy("Postponed %(count)s job.", "Postponed %(count)s jobs.", "n"),
        nothing=_("No matching job can be postponed."),
    ),
    BulkAction(
        "job",
        "cancel",
        DISCARD,
        CancelForm,
        verb=_("Cancel"),
        verb_for_all=_("Cancel all matching"),
        question=ngettext_lazy("Cancel %(count)s job", "Cancel %(count)s jobs", "n"),
        effect=_(
            "They get no further attempt. One that has finished steps stops before its next, after its "
            "children, and may compensate. This cannot be undone."
        ),
        report=ngettext_lazy("Cancelled %(count)s job.", "Cancelled %(count)s jobs.", "n"),
        nothing=_("No matching job is still under way."),
        final=True,
    ),
)
