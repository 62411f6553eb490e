"""A job, its history and its saved steps."""

from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.states import CLAIMABLE, CLOSED, COLUMNS, State
from celery_resilient.core.text import LONGEST_LABEL
from celery_resilient.policy import LONGEST_NAME
from django_celery_resilient.models.fields import (
    CAUSES,
    STATES,
    FilledIndex,
    PartitionIndex,
    SparseIndex,
    StateIndex,
    choices,
)
from django_celery_resilient.models.progress import JobProgress
from django_celery_resilient.models.querysets import JobQuerySet
from django_celery_resilient.models.result import ResultField

# The columns by which lists are filtered: see `queries.index_prefixes`.
JOB_INDEX_PREFIX = ("state", "policy", "task_name", "queue")
WAIT_INDEX_PREFIX = ("waiting_for", *JOB_INDEX_PREFIX)

_WITH_A_TIMER = (State.HELD, State.INLINE, *CLOSED)


def _fits_its_state() -> models.Q:
    """A row has the columns that its state requires, and none that its state does not allow."""
    rules = (
        models.Q(
            state__in=[state.value for state in COLUMNS if COLUMNS[state] == columns],
            **{f"{name}__isnull": name in columns.empty for name in columns.required + columns.empty},
        )
        for columns in dict.fromkeys(COLUMNS.values())
    )
    return models.Q(*rules, _connector=models.Q.OR)


class Labelled(models.Model):
    """What a job and its letter are found by."""

    app = models.CharField(_("Celery app"), max_length=LONGEST_LABEL)
    task_id = models.CharField(_("task id"), max_length=LONGEST_LABEL)
    task_name = models.CharField(_("task"), max_length=LONGEST_LABEL)
    queue = models.CharField(_("queue"), max_length=LONGEST_LABEL)
    policy = models.CharField(_("policy"), max_length=LONGEST_NAME, blank=True)
    partition = models.CharField(_("partition"), max_length=LONGEST_LABEL, blank=True)
    key = models.CharField(_("key"), max_length=LONGEST_LABEL, null=True, blank=True)
    arguments = models.TextField(_("arguments"), blank=True, help_text=_("With secrets masked."))
    replayable = models.BooleanField(_("replayable"), default=True)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.task_name}[{self.key or self.task_id}]"


class Failing(models.Model):
    """An error as text, with secrets masked."""

    error_type = models.CharField(_("error type"), max_length=LONGEST_LABEL, blank=True)
    error_message = models.TextField(_("error message"), blank=True)
    traceback = models.TextField(_("traceback"), blank=True)
    place = models.CharField(_("place in the code"), max_length=LONGEST_LABEL, blank=True)
    error_payload = models.TextField(null=True, blank=True)  # `ErrorInfo.error_payload`; NULL once erased

    class Meta:
        abstract = True


class Job(Labelled):
    """One publish of a task, through all its attempts and replays."""

    id = models.UUIDField(primary_key=True)
    root_id = models.CharField(max_length=LONGEST_LABEL, null=True, blank=True)  # NULL outside a canvas
    group_id = models.CharField(max_length=LONGEST_LABEL, null=True, blank=True)
    stamps = models.TextField(null=True, blank=True)
    idempotency_key = models.CharField(_("idempotency key"), max_length=LONGEST_LABEL)
    message = models.BinaryField(null=True)  # `Message.pack()`; NULL once erased

    priority = models.SmallIntegerField(_("priority"), db_default=0)
    via_broker = models.BooleanField(db_default=False)  # only the broker can deliver it
    needs_keys = models.CharField(max_length=LONGEST_LABEL, null=True, blank=True)  # `Labels.needs_keys`
    lane = models.CharField(max_length=16)  # `Labels.lane`

    # These five are NULL unless the task has `tenant_of` or `ordered_by`.
    grouping = models.CharField(max_length=16, null=True, blank=True)
    tenant = models.CharField(_("tenant"), max_length=LONGEST_LABEL, null=True, blank=True)
    tenant_key = models.CharField(max_length=16, null=True, blank=True)
    line = models.CharField(max_length=16, null=True, blank=True)
    position = models.BigIntegerField(null=True, blank=True)  # in its line: see `ledger.lines`

    # `celery_resilient.core.states` says which of the next six columns each state has.
    state = models.CharField(_("state"), max_length=12, choices=choices(STATES))
    # Claimable: when it may run. Held: its deadline. Inline: when a worker takes over. Closed: when to prune
    # it.
    due_at = models.DateTimeField(_("due"), null=True, blank=True)
    waiting_for = models.CharField(
        _("waiting for"), max_length=12, choices=choices(CAUSES), null=True, blank=True
    )
    gate = models.CharField(max_length=32, null=True, blank=True)  # the breaker or pause that holds it
    token = models.CharField(max_length=48, null=True, blank=True)
    worker = models.CharField(max_length=32, null=True, blank=True)
    outcome = models.CharField(max_length=12, null=True, blank=True)  # its state once Celery is notified

    result: Any = ResultField(null=True)
    interruption = models.TextField(null=True, blank=True)  # what cut its last attempt short, as JSON
    revoked = models.BooleanField(db_default=False)  # it must get no further attempt
    cancel_requested_at = models.DateTimeField(null=True, blank=True)  # its next step raises `Cancelled`
    for_breaker = models.BooleanField(db_default=False)  # it succeeded, under a policy that had a breaker

    # These three are NULL unless it is a child of `step.call` or `step.map`.
    parent = models.ForeignKey(
        "self",
        models.DO_NOTHING,
        db_constraint=False,
        db_index=False,
        null=True,
        blank=True,
        related_name="+",
    )
    fanout = models.UUIDField(null=True, blank=True)  # its `Fanout`
    child_number = models.IntegerField(null=True, blank=True)  # its place in the step's results

    uniqueness = models.TextField(null=True, blank=True)  # `Uniqueness.pack()`
    # Its unique key, until it has been compared with the key's other jobs.
    unmerged = models.CharField(max_length=32, null=True, blank=True)

    recorded_attempts = models.IntegerField(db_default=0)
    failures = models.IntegerField(_("failed attempts"), db_default=0)
    retries = models.IntegerField(_("task's own retries"), db_default=0)
    crashes = models.IntegerField(_("crashes"), db_default=0)
    replays = models.IntegerField(_("replays"), db_default=0)
    restarts = models.IntegerField(db_default=0)  # replays that undid finished steps and renewed their keys

    created_at = models.DateTimeField(_("created"))
    started_at = models.DateTimeField(_("first attempt"), null=True, blank=True)
    expires_at = models.DateTimeField(_("expires"), null=True, blank=True)
    updated_at = models.DateTimeField(_("last change"))

    objects = JobQuerySet.as_manager()

    class Meta:
        db_table = "resilient_job"
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        default_permissions = ("view",)
        # Every job pays for each index that is not sparse, twice.
        indexes = (
            models.Index(fields=["task_id"], name="resilient_job_task_id"),
            StateIndex(fields=["state", "lane", "due_at"], states=CLAIMABLE, name="resilient_job_claimable"),
            StateIndex(fields=["state", "due_at"], states=_WITH_A_TIMER, name="resilient_job_timer"),
            PartitionIndex(
                fields=["state", "policy", "partition", "updated_at"], name="resilient_job_partition"
            ),
            models.Index(fields=[*JOB_INDEX_PREFIX, "updated_at", "id"], name="resilient_job_filters"),
            SparseIndex(fields=[*WAIT_INDEX_PREFIX, "updated_at", "id"], name="resilient_job_wait_filters"),
            SparseIndex(fields=["unmerged"], name="resilient_job_unmerged"),
            SparseIndex(
                fields=["fanout", "state", "waiting_for", "child_number"], name="resilient_job_child"
            ),
            SparseIndex(fields=["key"], name="resilient_job_key"),
            SparseIndex(fields=["root_id", "updated_at"], name="resilient_job_root"),
            SparseIndex(fields=["group_id", "updated_at"], name="resilient_job_group"),
            SparseIndex(fields=["gate", "updated_at"], name="resilient_job_gate"),
            FilledIndex(
                fields=["state", "lane", "tenant_key", "line", "due_at"],
                filled="tenant_key",
                states=(State.QUEUED, State.WAITING),
                name="resilient_job_group_turns",
            ),
            FilledIndex(fields=["line", "position", "id"], filled="position", name="resilient_job_line"),
        )
        constraints = (
            models.CheckConstraint(condition=_fits_its_state(), name="resilient_job_state"),
            # Version 0.1 starts a job with INSERT IGNORE, to which MySQL would give a blank lane.
            models.CheckConstraint(
                condition=~models.Q(state=State.RUNNING.value, lane=""), name="resilient_job_has_lane"
            ),
        )

    @property
    def progress(self) -> JobProgress | None:
        """The job's last report, with `done`, `total`, `note` and `percent`. None if it has made none."""
        return getattr(self, "reported", None)


class Attempt(Failing):
    """A run that did not end in success, and what was decided after it."""

    # No constraint: it would lock the job's row on every insert. Pruning deletes a job's rows together.
    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="attempts"
    )
    sequence = models.IntegerField(
        null=True
    )  # its place in the job's history; NULL in rows of the first release
    number = models.IntegerField(_("attempt"))
    step = models.CharField(_("step"), max_length=LONGEST_LABEL, blank=True)
    cause = models.CharField(_("outcome"), max_length=12, choices=choices(CAUSES))
    why = models.TextField(_("decision"))
    until = models.DateTimeField(_("next run"), null=True, blank=True)  # NULL if it died or was held
    hostname = models.CharField(_("worker"), max_length=LONGEST_LABEL, blank=True)
    started_at = models.DateTimeField(_("started"))
    ended_at = models.DateTimeField(_("ended"))

    class Meta:
        db_table = "resilient_attempt"
        ordering = ("id",)
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["job", "sequence"], name="resilient_attempt_sequence"),
        )

    def __str__(self) -> str:
        return self.why


class Step(models.Model):
    """A checkpoint of a job."""

    class Status(models.TextChoices):
        OPEN = "open", _("Under way")
        DONE = "done", _("Done")
        FAILED = "failed", _("Failed")
        CANCELLED = "cancelled", _("Cancelled")

    pk = models.CompositePrimaryKey("job_id", "slot")
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="steps")
    slot = models.CharField(max_length=16)  # a digest of the key, which no collation can confuse
    key = models.CharField(_("key"), max_length=LONGEST_LABEL)
    kind = models.CharField(_("kind"), max_length=8)  # the method of `step`
    position = models.IntegerField()
    site = models.TextField(blank=True)  # where a step with no given key is called
    status = models.CharField(_("status"), max_length=12, choices=Status)
    # JSON, not masked: the value, or a failed step's error type and message. NULL once erased.
    value = models.TextField(null=True, blank=True)
    failures = models.IntegerField(_("failed attempts"))
    until = models.DateTimeField(null=True, blank=True)
    circuit = models.CharField(max_length=16, null=True, blank=True)  # the breaker that it counts for
    started_at = models.DateTimeField(_("started"))
    updated_at = models.DateTimeField(_("last change"))

    class Meta:
        db_table = "resilient_step"
        ordering = ("position",)
        default_permissions = ()
        indexes = (SparseIndex(fields=["circuit", "updated_at"], name="resilient_step_circuit"),)

    def __str__(self) -> str:
        return self.key


class PendingRevocation(models.Model):
    """A cancelled job whose revocation a worker has yet to announce to Celery."""

    job = models.OneToOneField(
        Job, models.DO_NOTHING, primary_key=True, db_constraint=False, related_name="+"
    )
    app = models.CharField(max_length=LONGEST_LABEL)
    due_at = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "resilient_pending_revocation"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)
