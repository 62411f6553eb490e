from typing import Any

import django.db.models.deletion
from django.db import migrations, models

import django_celery_resilient.models.fields
import django_celery_resilient.times


def store_any_text(apps: Any, editor: Any) -> None:
    """Many MySQL databases default to a character set in which an error's message would not fit."""
    if editor.connection.vendor == "mysql":
        for model in apps.get_app_config("django_celery_resilient").get_models():
            editor.execute(f"ALTER TABLE `{model._meta.db_table}` CONVERT TO CHARACTER SET utf8mb4")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Dial",
            fields=[
                ("name", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("value", models.FloatField(default=0)),
            ],
            options={
                "db_table": "resilient_dial",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Notice",
            fields=[
                ("topic", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("noted_at", models.DateTimeField()),
                ("due_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "db_table": "resilient_notice",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("policy", models.CharField(blank=True, max_length=100, verbose_name="policy")),
                ("task_name", models.CharField(blank=True, max_length=200, verbose_name="task")),
                ("partition", models.CharField(blank=True, max_length=200, verbose_name="partition")),
                ("note", models.TextField(blank=True, verbose_name="note")),
                ("until", models.DateTimeField(blank=True, null=True, verbose_name="until")),
                (
                    "actor",
                    models.CharField(blank=True, editable=False, max_length=200, verbose_name="paused by"),
                ),
                (
                    "created_at",
                    models.DateTimeField(
                        default=django_celery_resilient.times.now, editable=False, verbose_name="since"
                    ),
                ),
            ],
            options={
                "verbose_name": "pause",
                "verbose_name_plural": "pauses",
                "db_table": "resilient_pause",
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="ReplayBatch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("replay", "Replay"),
                            ("discard", "Discard"),
                            ("run_now", "Run now"),
                            ("postpone", "Postpone"),
                            ("cancel", "Cancel"),
                        ],
                        default="replay",
                        max_length=12,
                        verbose_name="action",
                    ),
                ),
                ("filters", models.JSONField(default=dict, verbose_name="filters")),
                ("as_of", models.DateTimeField(verbose_name="counted at")),
                ("options", models.JSONField(default=dict)),
                ("per_second", models.FloatField(blank=True, null=True, verbose_name="per second")),
                ("actor", models.CharField(blank=True, max_length=200, verbose_name="started by")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("trying", "Trying a few first"),
                            ("running", "Running"),
                            ("done", "Done"),
                            ("stopped", "Stopped"),
                            ("halted", "Stopped itself"),
                        ],
                        max_length=12,
                        verbose_name="status",
                    ),
                ),
                ("why", models.TextField(blank=True, verbose_name="reason")),
                ("total", models.BigIntegerField(verbose_name="total")),
                ("done", models.BigIntegerField(default=0, verbose_name="done")),
                ("cursor", models.CharField(blank=True, max_length=36)),
                ("canaries", models.JSONField(default=list)),
                ("due_at", models.DateTimeField(blank=True, db_index=True, null=True)),
                (
                    "created_at",
                    models.DateTimeField(default=django_celery_resilient.times.now, verbose_name="started"),
                ),
                ("finished_at", models.DateTimeField(blank=True, null=True, verbose_name="finished")),
            ],
            options={
                "verbose_name": "batch",
                "verbose_name_plural": "batches",
                "db_table": "resilient_batch",
                "ordering": ("-id",),
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="RetryPolicy",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=100, unique=True, verbose_name="name")),
                (
                    "max_attempts",
                    models.PositiveIntegerField(blank=True, null=True, verbose_name="max attempts"),
                ),
                (
                    "backoff",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("exponential", "exponential"),
                            ("linear", "linear"),
                            ("fibonacci", "fibonacci"),
                            ("fixed", "fixed"),
                        ],
                        max_length=16,
                        verbose_name="backoff",
                    ),
                ),
                ("delay", models.DurationField(blank=True, null=True, verbose_name="delay")),
                ("multiplier", models.FloatField(blank=True, null=True, verbose_name="multiplier")),
                ("max_delay", models.DurationField(blank=True, null=True, verbose_name="max delay")),
                ("delays", models.JSONField(blank=True, null=True, verbose_name="delays")),
                (
                    "jitter",
                    models.CharField(
                        blank=True,
                        choices=[("equal", "equal"), ("full", "full"), ("none", "none")],
                        max_length=16,
                        verbose_name="jitter",
                    ),
                ),
                ("timeout", models.DurationField(blank=True, null=True, verbose_name="timeout")),
                (
                    "on_timeout",
                    models.CharField(
                        blank=True,
                        choices=[("retry", "retry"), ("dead_letter", "dead_letter")],
                        max_length=16,
                        verbose_name="on timeout",
                    ),
                ),
                ("deadline", models.DurationField(blank=True, null=True, verbose_name="deadline")),
                ("retry_on", models.JSONField(blank=True, null=True, verbose_name="retry on")),
                ("fail_on", models.JSONField(blank=True, null=True, verbose_name="fail on")),
                (
                    "on_unknown",
                    models.CharField(
                        blank=True,
                        choices=[("retry", "retry"), ("dead_letter", "dead_letter")],
                        max_length=16,
                        verbose_name="on unknown error",
                    ),
                ),
                (
                    "max_crashes",
                    models.PositiveIntegerField(blank=True, null=True, verbose_name="max crashes"),
                ),
                ("breaker", models.BooleanField(blank=True, null=True, verbose_name="breaker")),
                (
                    "breaker_failures",
                    models.PositiveIntegerField(blank=True, null=True, verbose_name="failures"),
                ),
                ("breaker_cooldown", models.DurationField(blank=True, null=True, verbose_name="cooldown")),
                (
                    "breaker_max_cooldown",
                    models.DurationField(blank=True, null=True, verbose_name="max cooldown"),
                ),
                (
                    "release_per_second",
                    models.FloatField(blank=True, null=True, verbose_name="release per second"),
                ),
                (
                    "keep_succeeded",
                    models.DurationField(blank=True, null=True, verbose_name="keep succeeded"),
                ),
                ("declared", models.JSONField(blank=True, editable=False, null=True)),
                ("tasks", models.JSONField(blank=True, default=list, editable=False)),
            ],
            options={
                "verbose_name": "retry policy",
                "verbose_name_plural": "retry policies",
                "db_table": "resilient_retry_policy",
                "ordering": ("name",),
                "default_permissions": ("view", "change"),
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "minute", "policy", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("minute", models.BigIntegerField()),
                ("policy", models.CharField(blank=True, max_length=100)),
                ("succeeded", models.BigIntegerField(default=0)),
                ("retried", models.BigIntegerField(default=0)),
                ("timed_out", models.BigIntegerField(default=0)),
                ("died", models.BigIntegerField(default=0)),
            ],
            options={
                "db_table": "resilient_tally",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("app", models.CharField(max_length=200, verbose_name="Celery app")),
                ("hostname", models.CharField(max_length=200, verbose_name="name")),
                ("slots", models.IntegerField(verbose_name="concurrency")),
                ("started_at", models.DateTimeField(verbose_name="started")),
                ("seen_at", models.DateTimeField(verbose_name="last heartbeat")),
                ("lease_ends", models.FloatField()),
            ],
            options={
                "db_table": "resilient_worker",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Circuit",
            fields=[
                ("id", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("policy", models.CharField(max_length=100, verbose_name="policy")),
                ("partition", models.CharField(blank=True, max_length=200, verbose_name="partition")),
                (
                    "state",
                    models.CharField(
                        choices=[("closed", "Closed"), ("open", "Open"), ("recovering", "Recovering")],
                        default="closed",
                        max_length=12,
                        verbose_name="state",
                    ),
                ),
                ("failures", models.JSONField(default=dict)),
                ("cooldown", models.FloatField(default=0)),
                ("probe", models.CharField(blank=True, max_length=32)),
                ("last_probe", models.CharField(blank=True, max_length=32)),
                ("next_probe_at", models.DateTimeField(blank=True, null=True, verbose_name="next probe")),
                ("due_at", models.DateTimeField(blank=True, db_index=True, null=True)),
                ("revision", models.BigIntegerField(db_index=True, default=0)),
                (
                    "changed_at",
                    models.DateTimeField(default=django_celery_resilient.times.now, verbose_name="since"),
                ),
            ],
            options={
                "verbose_name": "breaker",
                "verbose_name_plural": "breakers",
                "db_table": "resilient_circuit",
                "default_permissions": ("view",),
                "indexes": [models.Index(fields=["state", "changed_at"], name="resilient_circuit_state")],
            },
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("app", models.CharField(max_length=200, verbose_name="Celery app")),
                ("task_id", models.CharField(max_length=200, verbose_name="task id")),
                ("task_name", models.CharField(max_length=200, verbose_name="task")),
                ("queue", models.CharField(max_length=200, verbose_name="queue")),
                ("policy", models.CharField(blank=True, max_length=100, verbose_name="policy")),
                ("partition", models.CharField(blank=True, max_length=200, verbose_name="partition")),
                ("key", models.CharField(blank=True, max_length=200, null=True, verbose_name="key")),
                (
                    "arguments",
                    models.TextField(blank=True, help_text="With secrets masked.", verbose_name="arguments"),
                ),
                ("replayable", models.BooleanField(default=True, verbose_name="replayable")),
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("root_id", models.CharField(blank=True, max_length=200, null=True)),
                ("group_id", models.CharField(blank=True, max_length=200, null=True)),
                ("stamps", models.TextField(blank=True, null=True)),
                ("idempotency_key", models.CharField(max_length=200, verbose_name="idempotency key")),
                ("message", models.BinaryField(null=True)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("held", "Held"),
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed as expected"),
                            ("dead", "Dead"),
                            ("discarded", "Discarded"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=12,
                        verbose_name="state",
                    ),
                ),
                (
                    "waiting_for",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("error", "Error"),
                            ("timeout", "Timeout"),
                            ("crash", "Crash"),
                            ("shutdown", "Shutdown"),
                            ("retry", "Task's own retry"),
                            ("requeue", "Requeue"),
                            ("snooze", "Snooze"),
                            ("sleep", "Sleeping step"),
                            ("poll", "Polling step"),
                            ("eta", "Scheduled time"),
                            ("breaker", "Open breaker"),
                            ("pause", "Pause"),
                            ("replay", "Replay"),
                            ("telling", "Broker or result backend"),
                        ],
                        max_length=12,
                        null=True,
                        verbose_name="waiting for",
                    ),
                ),
                ("due_at", models.DateTimeField(blank=True, null=True, verbose_name="due")),
                ("lane", models.CharField(blank=True, max_length=32, null=True)),
                ("gate", models.CharField(blank=True, max_length=32, null=True)),
                ("deliveries", models.IntegerField(db_default=0)),
                ("generation", models.IntegerField(db_default=0)),
                ("token", models.CharField(blank=True, max_length=48, null=True)),
                ("worker", models.CharField(blank=True, max_length=32, null=True)),
                ("revoked", models.BooleanField(db_default=False)),
                ("interruption", models.TextField(blank=True, null=True)),
                ("ending", models.CharField(blank=True, max_length=12, null=True)),
                ("result", models.BinaryField(null=True)),
                ("failures", models.IntegerField(db_default=0, verbose_name="failed attempts")),
                ("retries", models.IntegerField(db_default=0, verbose_name="task's own retries")),
                ("crashes", models.IntegerField(db_default=0, verbose_name="crashes")),
                ("replays", models.IntegerField(db_default=0, verbose_name="replays")),
                ("restarts", models.IntegerField(db_default=0)),
                ("created_at", models.DateTimeField(verbose_name="created")),
                ("started_at", models.DateTimeField(blank=True, null=True, verbose_name="first attempt")),
                ("expires_at", models.DateTimeField(blank=True, null=True, verbose_name="expires")),
                ("updated_at", models.DateTimeField(verbose_name="last change")),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "db_table": "resilient_job",
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["task_id"], name="resilient_job_task_id"),
                    models.Index(fields=["state", "due_at"], name="resilient_job_timer"),
                    models.Index(
                        fields=["state", "policy", "partition", "updated_at"], name="resilient_job_policy"
                    ),
                    models.Index(
                        fields=["state", "policy", "task_name", "queue", "updated_at", "id"],
                        name="resilient_job_shelf",
                    ),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["waiting_for", "state", "policy", "task_name", "queue", "updated_at", "id"],
                        name="resilient_job_wait_shelf",
                    ),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["key"], name="resilient_job_key"
                    ),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["root_id", "updated_at"], name="resilient_job_root"
                    ),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["group_id", "updated_at"], name="resilient_job_group"
                    ),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["lane", "due_at"], name="resilient_job_lane"
                    ),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["gate", "updated_at"], name="resilient_job_gate"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="ChordPart",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "group_id", "task_id", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("group_id", models.CharField(max_length=200)),
                ("task_id", models.CharField(max_length=200)),
                ("roll", models.TextField(blank=True, null=True)),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_celery_resilient.job",
                    ),
                ),
            ],
            options={
                "db_table": "resilient_chord_part",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("error_type", models.CharField(blank=True, max_length=200, verbose_name="error type")),
                ("error_message", models.TextField(blank=True, verbose_name="error message")),
                ("traceback", models.TextField(blank=True, verbose_name="traceback")),
                ("place", models.CharField(blank=True, max_length=200, verbose_name="place in the code")),
                ("number", models.IntegerField(verbose_name="attempt")),
                ("step", models.CharField(blank=True, max_length=200, verbose_name="step")),
                (
                    "cause",
                    models.CharField(
                        choices=[
                            ("error", "Error"),
                            ("timeout", "Timeout"),
                            ("crash", "Crash"),
                            ("shutdown", "Shutdown"),
                            ("retry", "Task's own retry"),
                            ("requeue", "Requeue"),
                            ("snooze", "Snooze"),
                            ("sleep", "Sleeping step"),
                            ("poll", "Polling step"),
                            ("eta", "Scheduled time"),
                            ("breaker", "Open breaker"),
                            ("pause", "Pause"),
                            ("replay", "Replay"),
                            ("telling", "Broker or result backend"),
                        ],
                        max_length=12,
                        verbose_name="outcome",
                    ),
                ),
                ("why", models.TextField(verbose_name="decision")),
                ("until", models.DateTimeField(blank=True, null=True, verbose_name="next run")),
                ("hostname", models.CharField(blank=True, max_length=200, verbose_name="worker")),
                ("started_at", models.DateTimeField(verbose_name="started")),
                ("ended_at", models.DateTimeField(verbose_name="ended")),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="attempts",
                        to="django_celery_resilient.job",
                    ),
                ),
            ],
            options={
                "db_table": "resilient_attempt",
                "ordering": ("id",),
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Action",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "created_at",
                    models.DateTimeField(
                        db_index=True, default=django_celery_resilient.times.now, verbose_name="time"
                    ),
                ),
                ("actor", models.CharField(blank=True, max_length=200, verbose_name="by")),
                (
                    "verb",
                    models.CharField(
                        choices=[
                            ("replay", "Replayed"),
                            ("edit", "Edited the arguments"),
                            ("discard", "Discarded"),
                            ("run_now", "Ran now"),
                            ("postpone", "Postponed"),
                            ("cancel", "Cancelled"),
                            ("erase", "Erased"),
                            ("prune", "Pruned"),
                            ("reveal", "Viewed the payload"),
                            ("pause", "Paused"),
                            ("resume", "Resumed"),
                            ("reset", "Reset the breaker"),
                            ("policy", "Changed the policy"),
                            ("start_batch", "Started a batch"),
                            ("stop_batch", "Stopped a batch"),
                        ],
                        max_length=12,
                        verbose_name="action",
                    ),
                ),
                ("subject", models.CharField(blank=True, max_length=200, verbose_name="subject")),
                ("note", models.TextField(blank=True, verbose_name="note")),
                ("details", models.JSONField(blank=True, default=dict, verbose_name="details")),
                (
                    "job",
                    models.ForeignKey(
                        blank=True,
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="actions",
                        to="django_celery_resilient.job",
                    ),
                ),
            ],
            options={
                "verbose_name": "action",
                "verbose_name_plural": "actions",
                "db_table": "resilient_action",
                "ordering": ("id",),
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="PolicyChange",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "created_at",
                    models.DateTimeField(default=django_celery_resilient.times.now, verbose_name="time"),
                ),
                ("actor", models.CharField(blank=True, max_length=200, verbose_name="by")),
                ("before", models.JSONField(verbose_name="before")),
                ("after", models.JSONField(verbose_name="after")),
                (
                    "policy",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="changes",
                        to="django_celery_resilient.retrypolicy",
                    ),
                ),
            ],
            options={
                "db_table": "resilient_policy_change",
                "ordering": ("-id",),
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name": "overview",
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("django_celery_resilient.worker",),
        ),
        migrations.CreateModel(
            name="DeadLetter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("app", models.CharField(max_length=200, verbose_name="Celery app")),
                ("task_id", models.CharField(max_length=200, verbose_name="task id")),
                ("task_name", models.CharField(max_length=200, verbose_name="task")),
                ("queue", models.CharField(max_length=200, verbose_name="queue")),
                ("policy", models.CharField(blank=True, max_length=100, verbose_name="policy")),
                ("partition", models.CharField(blank=True, max_length=200, verbose_name="partition")),
                ("key", models.CharField(blank=True, max_length=200, null=True, verbose_name="key")),
                (
                    "arguments",
                    models.TextField(blank=True, help_text="With secrets masked.", verbose_name="arguments"),
                ),
                ("replayable", models.BooleanField(default=True, verbose_name="replayable")),
                ("error_type", models.CharField(blank=True, max_length=200, verbose_name="error type")),
                ("error_message", models.TextField(blank=True, verbose_name="error message")),
                ("traceback", models.TextField(blank=True, verbose_name="traceback")),
                ("place", models.CharField(blank=True, max_length=200, verbose_name="place in the code")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("replaying", "Replaying"),
                            ("resolved", "Resolved"),
                            ("discarded", "Discarded"),
                        ],
                        default="open",
                        max_length=12,
                        verbose_name="status",
                    ),
                ),
                (
                    "reason",
                    models.CharField(
                        choices=[
                            ("permanent", "Permanent error"),
                            ("unknown_error", "Unknown error"),
                            ("exhausted", "Out of attempts"),
                            ("timeout", "Timed out"),
                            ("deadline", "Past its deadline"),
                            ("crashed", "Crashed"),
                            ("expired", "Expired"),
                            ("unregistered", "Unregistered task"),
                            ("undecodable", "Undecodable message"),
                            ("chord_broken", "Broken chord"),
                            ("code_changed", "Code changed"),
                        ],
                        max_length=16,
                        verbose_name="reason",
                    ),
                ),
                ("why", models.TextField(verbose_name="decision")),
                ("step", models.CharField(blank=True, max_length=200, verbose_name="step")),
                ("kind", models.CharField(max_length=16)),
                ("errbacks_ran", models.BooleanField(default=False)),
                ("timed_out", models.BooleanField(default=False)),
                ("completed", models.BooleanField(default=False)),
                ("original", models.BinaryField(null=True)),
                ("created_at", models.DateTimeField(verbose_name="first died")),
                ("died_at", models.DateTimeField(verbose_name="died")),
                ("closed_at", models.DateTimeField(blank=True, null=True, verbose_name="closed")),
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="letter",
                        to="django_celery_resilient.job",
                    ),
                ),
            ],
            options={
                "verbose_name": "dead letter",
                "verbose_name_plural": "dead letters",
                "db_table": "resilient_dead_letter",
                "permissions": (
                    ("view_payload", "Can view payloads and secrets"),
                    ("replay_deadletter", "Can replay dead letters, and run or postpone jobs"),
                    ("edit_arguments", "Can edit the arguments of dead letters"),
                    ("discard_deadletter", "Can discard dead letters and cancel jobs"),
                    ("pause_jobs", "Can pause and resume jobs, and reset breakers"),
                ),
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(
                        fields=["status", "reason", "kind", "policy", "task_name", "queue", "died_at", "id"],
                        name="resilient_letter_shelf",
                    ),
                    models.Index(
                        fields=[
                            "partition",
                            "status",
                            "reason",
                            "kind",
                            "policy",
                            "task_name",
                            "queue",
                            "died_at",
                            "id",
                        ],
                        name="resilient_letter_partition",
                    ),
                    models.Index(fields=["status", "died_at"], name="resilient_letter_time"),
                    models.Index(fields=["task_id"], name="resilient_letter_task_id"),
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["key"], name="resilient_letter_key"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Step",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "job_id", "slot", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("slot", models.CharField(max_length=16)),
                ("key", models.CharField(max_length=200, verbose_name="key")),
                ("kind", models.CharField(max_length=8, verbose_name="kind")),
                ("position", models.IntegerField()),
                ("site", models.TextField(blank=True)),
                (
                    "status",
                    models.CharField(
                        choices=[("open", "Under way"), ("done", "Done"), ("failed", "Failed")],
                        max_length=8,
                        verbose_name="status",
                    ),
                ),
                ("value", models.TextField(blank=True, null=True)),
                ("failures", models.IntegerField(verbose_name="failed attempts")),
                ("until", models.DateTimeField(blank=True, null=True)),
                ("circuit", models.CharField(blank=True, max_length=16, null=True)),
                ("started_at", models.DateTimeField(verbose_name="started")),
                ("updated_at", models.DateTimeField(verbose_name="last change")),
                (
                    "job",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="steps",
                        to="django_celery_resilient.job",
                    ),
                ),
            ],
            options={
                "db_table": "resilient_step",
                "ordering": ("position",),
                "default_permissions": (),
                "indexes": [
                    django_celery_resilient.models.fields.SparseIndex(
                        fields=["circuit", "updated_at"], name="resilient_step_circuit"
                    )
                ],
            },
        ),
        migrations.RunPython(
            store_any_text, migrations.RunPython.noop, atomic=False, hints={"model_name": "job"}
        ),
    ]
