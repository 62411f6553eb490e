"""A job, its history and its saved steps."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from celery_resilient.core.text import LONGEST_LABEL
from celery_resilient.policy import LONGEST_NAME
from django_celery_resilient.models.fields import CAUSES, STATES, SparseIndex, choices

# The columns by which lists are filtered: see `queries.index_prefixes`.
JOB_INDEX_PREFIX = ("state", "policy", "task_name", "queue")
WAIT_INDEX_PREFIX = ("waiting_for", *JOB_INDEX_PREFIX)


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

    state = models.CharField(_("state"), max_length=12, choices=choices(STATES))
    waiting_for = models.CharField(
        _("waiting for"), max_length=12, choices=choices(CAUSES), null=True, blank=True
    )
    # The job's one timer. Waiting: publish it. Queued: publish again. Held: its deadline. Closed: prune it.
    due_at = models.DateTimeField(_("due"), null=True, blank=True)
    lane = models.CharField(max_length=32, null=True, blank=True)  # set while the dispatcher has work to do
    gate = models.CharField(max_length=32, null=True, blank=True)  # the breaker or pause that holds it
    deliveries = models.IntegerField(db_default=0)  # publishes of this generation

    generation = models.IntegerField(db_default=0)
    token = models.CharField(max_length=48, null=True, blank=True)
    worker = models.CharField(max_length=32, null=True, blank=True)
    revoked = models.BooleanField(db_default=False)
    interruption = models.TextField(null=True, blank=True)
    ending = models.CharField(max_length=12, null=True, blank=True)  # the state to take once Celery is told
    result = models.BinaryField(null=True)

    failures = models.IntegerField(_("failed attempts"), db_default=0)
    retries = models.IntegerField(_("task's own retries"), db_default=0)
    crashes = models.IntegerField(_("crashes"), db_default=0)
    replays = models.IntegerField(_("replays"), db_default=0)
    restarts = models.IntegerField(db_default=0)  # replays that undid finished steps and renewed their keys

    created_at = models.DateTimeField(_("created"))
    started_at = models.DateTimeField(_("first attempt"), null=True, blank=True)
    expires_at = models.DateTimeField(_("expires"), null=True, blank=True)
    updated_at = models.DateTimeField(_("last change"))

    class Meta:
        db_table = "resilient_job"
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        default_permissions = ("view",)
        # Every job pays for each index that is not sparse, twice.
        indexes = (
            models.Index(fields=["task_id"], name="resilient_job_task_id"),
            models.Index(fields=["state", "due_at"], name="resilient_job_timer"),
            models.Index(fields=["state", "policy", "partition", "updated_at"], name="resilient_job_policy"),
            models.Index(fields=[*JOB_INDEX_PREFIX, "updated_at", "id"], name="resilient_job_shelf"),
            SparseIndex(fields=[*WAIT_INDEX_PREFIX, "updated_at", "id"], name="resilient_job_wait_shelf"),
            SparseIndex(fields=["key"], name="resilient_job_key"),
            SparseIndex(fields=["root_id", "updated_at"], name="resilient_job_root"),
            SparseIndex(fields=["group_id", "updated_at"], name="resilient_job_group"),
            SparseIndex(fields=["lane", "due_at"], name="resilient_job_lane"),
            SparseIndex(fields=["gate", "updated_at"], name="resilient_job_gate"),
        )


class Attempt(Failing):
    """A run that did not end in success, and what was decided after it."""

    # No constraint: it would lock the job's row on every insert. Pruning deletes a job's rows together.
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="attempts")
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

    def __str__(self) -> str:
        return self.why


class Step(models.Model):
    """A checkpoint of a job."""

    class Status(models.TextChoices):
        OPEN = "open", _("Under way")
        DONE = "done", _("Done")
        FAILED = "failed", _("Failed")

    pk = models.CompositePrimaryKey("job_id", "slot")
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="steps")
    slot = models.CharField(max_length=16)  # a digest of the key, which no collation can confuse
    key = models.CharField(_("key"), max_length=LONGEST_LABEL)
    kind = models.CharField(_("kind"), max_length=8)  # run, delay or poll
    position = models.IntegerField()
    site = models.TextField(blank=True)  # where a step with no given key is called
    status = models.CharField(_("status"), max_length=8, choices=Status)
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


class ChordPart(models.Model):
    """A member's return to its chord, kept so that it counts once and can be amended by a replay."""

    pk = models.CompositePrimaryKey("group_id", "task_id")
    group_id = models.CharField(max_length=LONGEST_LABEL)
    task_id = models.CharField(max_length=LONGEST_LABEL)
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="+")
    roll = models.TextField(null=True, blank=True)  # if it failed: what the backend then knew of the chord

    class Meta:
        db_table = "resilient_chord_part"
        default_permissions = ()

    def __str__(self) -> str:
        return self.task_id
