"""The page of one job, which is also the page of its dead letter."""

import json
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote
from uuid import UUID

from django.apps import apps
from django.contrib.admin import AdminSite
from django.core.paginator import Page, Paginator
from django.db.models import OuterRef, Q
from django.db.models.functions import Left
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from celery_resilient.core import encryption
from celery_resilient.core.decision import Cause, Reason
from celery_resilient.core.states import EXECUTING, PENDING, UNFINISHED
from django_celery_resilient import conf
from django_celery_resilient.admin.base import SIGNAL, Pages, actor, may
from django_celery_resilient.admin.bulk_actions import JOB_ACTIONS, BulkAction
from django_celery_resilient.admin.timeline import timeline
from django_celery_resilient.models import Action, DeadLetter, Job, RetryPolicy, Signal, UniqueKey
from django_celery_resilient.operations import audit, batches, letters, payloads
from django_celery_resilient.queries import flow
from django_celery_resilient.queries.arguments import by_name
from django_celery_resilient.queries.attempts import failed_attempts
from django_celery_resilient.queries.canvas import Canvas, canvas_of
from django_celery_resilient.queries.workflows import Node, tree_of

_STEPS_A_PAGE = 100
_SIGNALS_SHOWN = 100
_START_OF_A_VALUE = 2000


class Payload(NamedTuple):
    """True values, as text. Either is None if it is erased or is not JSON."""

    current: str | None
    original: str | None


def show(pages: Pages, request: HttpRequest, job: Job, *, reveal: bool = False) -> HttpResponse:
    """The caller has checked the permission to `reveal`."""
    detail = JobDetail(job, request, pages.admin_site)
    if reveal:
        audit_reveal(request, job)
    history = timeline(job)
    if reveal:
        detail.decrypt_steps()
        for row in filter(None, (detail.letter, *(event.attempt for event in history.events))):
            payloads.reveal_error(row)
    return pages.render(
        request,
        "job",
        f"{job.task_name} · {job.key or job.task_id}",
        job=job,
        letter=detail.letter,
        detail=detail,
        timeline=history,
        pending=UNFINISHED,
        payload=detail.payload() if reveal else None,
        live=2 if job.state in UNFINISHED and not reveal else None,
    )


def audit_reveal(request: HttpRequest, job: Job) -> None:
    audit.record_jobs(job._state.db or "", Action.Verb.REVEAL, [job.pk], actor(request))


def as_json(value: object) -> str:
    # A lone surrogate cannot be sent to a browser. Its escape is the same string in JSON.
    return json.dumps(value, indent=2, ensure_ascii=False).encode(errors="backslashreplace").decode()


class JobDetail:
    def __init__(self, job: Job, request: HttpRequest, site: AdminSite) -> None:
        self._job, self._request, self._site = job, request, site
        self._jobs = Job.objects.using(job._state.db)
        self._letters = DeadLetter.objects.using(job._state.db).filter(job_id=job.pk)
        self.letter = self._letters.first()

    @property
    def is_open(self) -> bool:
        return bool(self.letter and self.letter.status == DeadLetter.Status.OPEN)

    @property
    def lacks_results(self) -> bool:
        return bool(self.letter and self.letter.reason == Reason.CHORD_BROKEN)

    @cached_property
    def cautions(self) -> letters.Cautions:
        return letters.cautions(self._letters)

    @cached_property
    def bulk_actions(self) -> list[BulkAction]:
        """What this person can do to the job as it is now."""
        row = self._jobs.filter(pk=self._job.pk)
        return [
            bulk_action
            for bulk_action in (JOB_ACTIONS if self._job.state in UNFINISHED else ())
            if may(self._request, bulk_action.needs)
            and row.filter(batches.OPERATIONS[bulk_action.action].applies_to).exists()
        ]

    @cached_property
    def steps(self) -> "Page[Any]":
        steps = self._job.steps.defer("value")
        shown = steps.annotate(
            has_value=Q(value__isnull=False),
            start=Left("value", _START_OF_A_VALUE),
            failed_attempts=failed_attempts("job_id", step=OuterRef("key")),
        )
        return Paginator(shown, _STEPS_A_PAGE).get_page(self._request.GET.get("page"))

    @property
    def arguments(self) -> str:
        return by_name(self._job)

    @cached_property
    def blocker(self) -> flow.Blocker | None:
        return flow.blocker(self._job)

    @cached_property
    def blocks_its_line(self) -> bool:
        return bool(
            self._job.position and self.is_open and flow.blocking_jobs().filter(pk=self._job.pk).exists()
        )

    @cached_property
    def twin(self) -> UUID | None:
        """The job with the same unique key that this one is held for."""
        if not (self._job.gate and self._job.waiting_for == Cause.UNIQUE):
            return None
        keys = UniqueKey.objects.using(self._jobs.db).filter(pk=self._job.gate)
        return keys.values_list("started", flat=True).first()

    @cached_property
    def tree(self) -> list[Node]:
        return tree_of(self._job)

    @cached_property
    def signals(self) -> list[Signal]:
        """The latest, oldest first."""
        return list(self._job.signals.defer("value").order_by("-pk")[:_SIGNALS_SHOWN])[::-1]

    @property
    def may_signal(self) -> bool:
        is_receptive = self._job.state in (*PENDING, *EXECUTING) and self._job.policy
        return bool(is_receptive) and may(self._request, SIGNAL)

    @cached_property
    def canvas(self) -> Canvas:
        return canvas_of(self._job)

    @cached_property
    def policy(self) -> RetryPolicy | None:
        return RetryPolicy.objects.using(self._jobs.db).filter(name=self._job.policy).first()

    @property
    def flower_url(self) -> str:
        return conf.flower_url() and f"{conf.flower_url()}/task/{quote(self._job.task_id, safe='')}"

    @cached_property
    def result_url(self) -> str:
        if not apps.is_installed("django_celery_results"):
            return ""
        model = apps.get_app_config("django_celery_results").get_model("TaskResult")
        results = model._default_manager.filter(task_id=self._job.task_id).values_list("pk", flat=True)
        viewable = self._site.is_registered(model) and self._site.get_model_admin(model).has_view_permission(
            self._request
        )
        if viewable and (pk := results.first()):
            page = "admin:django_celery_results_taskresult_change"
            return reverse(page, args=[pk], current_app=self._site.name)
        return ""

    def decrypt_steps(self) -> None:
        """Only the start of each value has been read, and an encrypted one opens only as a whole."""
        for step in self.steps:
            if encryption.key_id_of(step.start):
                step.start = encryption.readable(step.value or "")[:_START_OF_A_VALUE]

    def payload(self) -> Payload:
        original = self.letter.original if self.letter else None
        return Payload(_arguments(self._job), _arguments(Job(message=original)))


def _arguments(job: Job) -> str | None:
    if (arguments := payloads.arguments_of(job)) is None:
        return None
    args, kwargs = arguments
    return as_json({"args": args, "kwargs": kwargs})
