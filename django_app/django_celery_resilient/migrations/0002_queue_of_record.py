from collections.abc import Callable
from typing import Any

import django.db.models.deletion
from django.db import migrations, models

import django_celery_resilient.models.fields
import django_celery_resilient.times
from django_celery_resilient.migrations import _queue_of_record as steps

_NOTHING = migrations.RunPython.noop


def _run(
    forward: Callable[..., None], backward: Callable[..., None] = _NOTHING, **options: Any
) -> migrations.RunPython:
    return migrations.RunPython(forward, backward, hints={"model_name": "job"}, **options)


class Migration(migrations.Migration):
    dependencies = [("django_celery_resilient", "0001_initial")]

    operations = [
        _run(steps.refuse_live_workers),
        # Workers of 0.1 read this table as they start, so from here on none can start.
        migrations.RenameModel("Dial", "Counter"),
        migrations.AlterModelTable("Counter", "resilient_counter"),
        migrations.RenameModel("Tally", "MinuteStats"),
        migrations.AlterModelTable("MinuteStats", "resilient_minute_stats"),
        migrations.RenameModel("Notice", "SentAlert"),
        migrations.AlterModelTable("SentAlert", "resilient_sent_alert"),
        migrations.RenameField("Job", "ending", "outcome"),
        migrations.CreateModel(
            name="BatchLetter",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=16)),
            ],
            options={
                "db_table": "resilient_batch_letter",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="PendingRevocation",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="django_celery_resilient.job",
                    ),
                ),
                ("app", models.CharField(max_length=200)),
                ("due_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "db_table": "resilient_pending_revocation",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ServedQueue",
            fields=[
                ("id", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("app", models.CharField(max_length=200)),
                ("name", models.CharField(max_length=200)),
            ],
            options={
                "db_table": "resilient_served_queue",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Submission",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                (
                    "created_at",
                    models.DateTimeField(db_index=True, default=django_celery_resilient.times.now),
                ),
                ("answer", models.JSONField(null=True)),
            ],
            options={
                "db_table": "resilient_submission",
                "default_permissions": (),
            },
        ),
        migrations.RemoveIndex(
            model_name="job",
            name="resilient_job_timer",
        ),
        migrations.RemoveIndex(
            model_name="job",
            name="resilient_job_lane",
        ),
        migrations.RemoveField(
            model_name="job",
            name="deliveries",
        ),
        migrations.AddField(
            model_name="attempt",
            name="sequence",
            field=models.IntegerField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="priority",
            field=models.SmallIntegerField(db_default=0, verbose_name="priority"),
        ),
        migrations.AddField(
            model_name="job",
            name="recorded_attempts",
            field=models.IntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="via_broker",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="replaybatch",
            name="causes",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="worker",
            name="active_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="worker",
            name="queues",
            field=models.JSONField(default=list, verbose_name="queues"),
        ),
        migrations.AddField(
            model_name="worker",
            name="tasks",
            field=models.JSONField(default=list),
        ),
        migrations.AlterField(
            model_name="action",
            name="verb",
            field=models.CharField(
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
                    ("resume_batch", "Continued a batch"),
                ],
                max_length=12,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="cause",
            field=models.CharField(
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
                    ("notify", "Broker or result backend"),
                ],
                max_length=12,
                verbose_name="outcome",
            ),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="job",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="attempts",
                to="django_celery_resilient.job",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="state",
            field=models.CharField(
                choices=[
                    ("queued", "Queued"),
                    ("waiting", "Waiting"),
                    ("held", "Held"),
                    ("claimed", "Claimed"),
                    ("running", "Running"),
                    ("inline", "Running in its caller"),
                    ("finishing", "Finishing"),
                    ("unnotified", "Waiting to notify Celery"),
                    ("succeeded", "Succeeded"),
                    ("failed", "Failed, no dead letter"),
                    ("dead", "Dead"),
                    ("discarded", "Discarded"),
                    ("cancelled", "Cancelled"),
                    ("published", "Handed to the broker"),
                ],
                max_length=12,
                verbose_name="state",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="waiting_for",
            field=models.CharField(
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
                    ("notify", "Broker or result backend"),
                ],
                max_length=12,
                null=True,
                verbose_name="waiting for",
            ),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(fields=("job", "sequence"), name="resilient_attempt_sequence"),
        ),
        migrations.AddField(
            model_name="batchletter",
            name="batch",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="+",
                to="django_celery_resilient.replaybatch",
            ),
        ),
        migrations.AddField(
            model_name="batchletter",
            name="letter",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_celery_resilient.deadletter",
            ),
        ),
        migrations.AddIndex(
            model_name="batchletter",
            index=models.Index(fields=["batch", "kind", "id"], name="resilient_batch_letter_kind"),
        ),
        migrations.RemoveField(model_name="job", name="lane"),
        migrations.AddField(
            model_name="job",
            name="lane",
            field=models.CharField(default="", max_length=16),
            preserve_default=False,
        ),
        _run(steps.convert_jobs),
        _run(steps.convert_closed_jobs),
        _run(steps.convert_batches),
        migrations.RemoveField(
            model_name="job",
            name="generation",
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.StateIndex(
                fields=["state", "lane", "due_at"],
                name="resilient_job_claimable",
                states=["queued", "waiting", "unnotified"],
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.StateIndex(
                fields=["state", "due_at"],
                name="resilient_job_timer",
                states=["held", "inline", "succeeded", "failed", "discarded", "cancelled", "published"],
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(
                        ("due_at__isnull", False),
                        ("gate__isnull", True),
                        ("outcome__isnull", True),
                        (
                            "state__in",
                            ["queued", "succeeded", "failed", "discarded", "cancelled", "published"],
                        ),
                        ("token__isnull", True),
                        ("waiting_for__isnull", True),
                        ("worker__isnull", True),
                    ),
                    models.Q(
                        ("due_at__isnull", False),
                        ("gate__isnull", True),
                        ("outcome__isnull", True),
                        ("state__in", ["waiting"]),
                        ("token__isnull", True),
                        ("waiting_for__isnull", False),
                        ("worker__isnull", True),
                    ),
                    models.Q(
                        ("gate__isnull", False),
                        ("outcome__isnull", True),
                        ("state__in", ["held"]),
                        ("token__isnull", True),
                        ("waiting_for__isnull", False),
                        ("worker__isnull", True),
                    ),
                    models.Q(
                        ("due_at__isnull", False),
                        ("gate__isnull", True),
                        ("outcome__isnull", True),
                        ("state__in", ["claimed"]),
                        ("token__isnull", False),
                        ("worker__isnull", False),
                    ),
                    models.Q(
                        ("due_at__isnull", True),
                        ("gate__isnull", True),
                        ("outcome__isnull", True),
                        ("state__in", ["running"]),
                        ("token__isnull", False),
                        ("waiting_for__isnull", True),
                        ("worker__isnull", False),
                    ),
                    models.Q(
                        ("due_at__isnull", False),
                        ("gate__isnull", True),
                        ("outcome__isnull", True),
                        ("state__in", ["inline"]),
                        ("token__isnull", False),
                        ("waiting_for__isnull", True),
                        ("worker__isnull", True),
                    ),
                    models.Q(
                        ("due_at__isnull", True),
                        ("gate__isnull", True),
                        ("outcome__isnull", False),
                        ("state__in", ["finishing"]),
                        ("token__isnull", False),
                        ("waiting_for__isnull", True),
                    ),
                    models.Q(
                        ("due_at__isnull", False),
                        ("gate__isnull", True),
                        ("outcome__isnull", False),
                        ("state__in", ["unnotified"]),
                        ("token__isnull", True),
                        ("waiting_for__isnull", True),
                        ("worker__isnull", True),
                    ),
                    models.Q(
                        ("due_at__isnull", True),
                        ("gate__isnull", True),
                        ("outcome__isnull", True),
                        ("state__in", ["dead"]),
                        ("token__isnull", True),
                        ("waiting_for__isnull", True),
                        ("worker__isnull", True),
                    ),
                    _connector="OR",
                ),
                name="resilient_job_state",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(("lane", ""), ("state", "running"), _negated=True),
                name="resilient_job_has_lane",
            ),
        ),
        migrations.CreateModel(
            name="Chord",
            fields=[
                ("group_id", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("size", models.IntegerField(db_default=0)),
                ("recorded", models.IntegerField(db_default=0)),
                ("header", models.TextField(blank=True)),
                ("updated_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "db_table": "resilient_chord",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Duplicates",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        primary_key=True,
                        related_name="duplicates",
                        serialize=False,
                        to="django_celery_resilient.job",
                    ),
                ),
                ("absorbed", models.BigIntegerField(default=0)),
                ("absorbed_by", models.UUIDField(null=True)),
            ],
            options={
                "db_table": "resilient_duplicates",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Fanout",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("slot", models.CharField(max_length=16)),
                ("step", models.CharField(max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("cancelling", "Cancelling"),
                            ("joined", "Joined"),
                            ("abandoned", "Abandoned"),
                            ("closed", "Closed"),
                        ],
                        default="open",
                        max_length=12,
                    ),
                ),
                ("depth", models.SmallIntegerField()),
                ("total", models.IntegerField(null=True)),
                ("concurrency", models.IntegerField(null=True)),
                ("return_errors", models.BooleanField()),
                ("compensates", models.BooleanField()),
                ("keeps_results", models.BooleanField(default=False)),
                ("erased", models.IntegerField(default=0)),
                ("created_at", models.DateTimeField()),
            ],
            options={
                "db_table": "resilient_fanout",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="JobProgress",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        primary_key=True,
                        related_name="reported",
                        serialize=False,
                        to="django_celery_resilient.job",
                    ),
                ),
                ("done", models.BigIntegerField(verbose_name="done")),
                ("total", models.BigIntegerField(blank=True, null=True, verbose_name="total")),
                ("note", models.CharField(blank=True, max_length=200, verbose_name="note")),
                ("updated_at", models.DateTimeField(verbose_name="last change")),
            ],
            options={
                "db_table": "resilient_progress",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="PendingCheck",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("due_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "db_table": "resilient_pending_check",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="PrunedSuccesses",
            fields=[
                ("circuit", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("times", models.JSONField()),
                ("updated_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "db_table": "resilient_pruned_successes",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="RateWindow",
            fields=[
                ("id", models.CharField(max_length=16, primary_key=True, serialize=False)),
                ("starts", models.TextField()),
                ("empty_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "db_table": "resilient_rate_window",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Signal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, verbose_name="signal")),
                ("gate", models.CharField(blank=True, max_length=32, null=True)),
                ("identity", models.CharField(blank=True, max_length=32, null=True)),
                ("value", models.TextField(blank=True, null=True)),
                ("step", models.CharField(blank=True, max_length=200, verbose_name="received by step")),
                ("actor", models.CharField(blank=True, max_length=200, verbose_name="by")),
                ("created_at", models.DateTimeField(verbose_name="sent")),
                ("received_at", models.DateTimeField(blank=True, null=True, verbose_name="received")),
            ],
            options={
                "db_table": "resilient_signal",
                "ordering": ("id",),
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="UniqueKey",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("started", models.UUIDField(null=True)),
                ("waiting", models.UUIDField(null=True)),
            ],
            options={
                "db_table": "resilient_unique_key",
                "default_permissions": (),
            },
        ),
        migrations.AlterModelOptions(
            name="deadletter",
            options={
                "default_permissions": ("view",),
                "permissions": (
                    ("view_payload", "Can view payloads and secrets"),
                    ("replay_deadletter", "Can replay dead letters, and run or postpone jobs"),
                    ("edit_arguments", "Can edit the arguments of dead letters"),
                    ("discard_deadletter", "Can discard dead letters and cancel jobs"),
                    ("signal_job", "Can send signals to jobs"),
                    ("pause_jobs", "Can pause and resume jobs, and reset breakers"),
                ),
                "verbose_name": "dead letter",
                "verbose_name_plural": "dead letters",
            },
        ),
        migrations.RemoveIndex(
            model_name="job",
            name="resilient_job_policy",
        ),
        migrations.AddField(
            model_name="attempt",
            name="error_payload",
            field=models.TextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="chordpart",
            name="closed",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="chordpart",
            name="failed",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="chordpart",
            name="position",
            field=models.IntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="chordpart",
            name="recorded",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="chordpart",
            name="value",
            field=models.BinaryField(null=True),
        ),
        migrations.AddField(
            model_name="deadletter",
            name="error_payload",
            field=models.TextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="cancel_requested_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="child_number",
            field=models.IntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="fanout",
            field=models.UUIDField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="for_breaker",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="grouping",
            field=models.CharField(blank=True, max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="line",
            field=models.CharField(blank=True, max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="needs_keys",
            field=models.CharField(blank=True, max_length=200, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="parent",
            field=models.ForeignKey(
                blank=True,
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_celery_resilient.job",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="position",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="tenant",
            field=models.CharField(blank=True, max_length=200, null=True, verbose_name="tenant"),
        ),
        migrations.AddField(
            model_name="job",
            name="tenant_key",
            field=models.CharField(blank=True, max_length=16, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="uniqueness",
            field=models.TextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="unmerged",
            field=models.CharField(blank=True, max_length=32, null=True),
        ),
        migrations.AddField(
            model_name="retrypolicy",
            name="after_dead_letter",
            field=models.CharField(
                blank=True,
                choices=[("block", "block"), ("continue", "continue")],
                db_default="",
                default="",
                max_length=16,
                verbose_name="after a dead letter",
            ),
        ),
        migrations.AddField(
            model_name="retrypolicy",
            name="max_concurrency",
            field=models.PositiveIntegerField(blank=True, null=True, verbose_name="max concurrency"),
        ),
        migrations.AddField(
            model_name="retrypolicy",
            name="max_rate",
            field=models.CharField(blank=True, max_length=32, null=True, verbose_name="max rate"),
        ),
        migrations.AddField(
            model_name="retrypolicy",
            name="tenant_concurrency",
            field=models.PositiveIntegerField(blank=True, null=True, verbose_name="tenant concurrency"),
        ),
        migrations.AddField(
            model_name="retrypolicy",
            name="tenant_rate",
            field=models.CharField(blank=True, max_length=32, null=True, verbose_name="tenant rate"),
        ),
        migrations.AddField(
            model_name="worker",
            name="key_ids",
            field=models.JSONField(null=True),
        ),
        migrations.AlterField(
            model_name="action",
            name="verb",
            field=models.CharField(
                choices=[
                    ("replay", "Replayed"),
                    ("edit", "Edited the arguments"),
                    ("discard", "Discarded"),
                    ("run_now", "Ran now"),
                    ("postpone", "Postponed"),
                    ("cancel", "Cancelled"),
                    ("signal", "Sent a signal"),
                    ("move", "Moved to another queue"),
                    ("export", "Exported to the broker"),
                    ("erase", "Erased"),
                    ("prune", "Pruned"),
                    ("rotate", "Rotated the encryption keys"),
                    ("reveal", "Viewed the payload"),
                    ("pause", "Paused"),
                    ("resume", "Resumed"),
                    ("reset", "Reset the breaker"),
                    ("policy", "Changed the policy"),
                    ("start_batch", "Started a batch"),
                    ("stop_batch", "Stopped a batch"),
                    ("resume_batch", "Continued a batch"),
                ],
                max_length=12,
                verbose_name="action",
            ),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="cause",
            field=models.CharField(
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
                    ("signal", "Signal"),
                    ("children", "Its children"),
                    ("parent", "Release by its parent"),
                    ("eta", "Scheduled time"),
                    ("breaker", "Open breaker"),
                    ("pause", "Pause"),
                    ("unique", "A job with the same unique key"),
                    ("replay", "Replay"),
                    ("notify", "Broker or result backend"),
                ],
                max_length=12,
                verbose_name="outcome",
            ),
        ),
        migrations.AlterField(
            model_name="deadletter",
            name="reason",
            field=models.CharField(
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
                    ("cancelled", "A child was cancelled"),
                ],
                max_length=16,
                verbose_name="reason",
            ),
        ),
        migrations.AlterField(
            model_name="job",
            name="waiting_for",
            field=models.CharField(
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
                    ("signal", "Signal"),
                    ("children", "Its children"),
                    ("parent", "Release by its parent"),
                    ("eta", "Scheduled time"),
                    ("breaker", "Open breaker"),
                    ("pause", "Pause"),
                    ("unique", "A job with the same unique key"),
                    ("replay", "Replay"),
                    ("notify", "Broker or result backend"),
                ],
                max_length=12,
                null=True,
                verbose_name="waiting for",
            ),
        ),
        migrations.AlterField(
            model_name="step",
            name="status",
            field=models.CharField(
                choices=[
                    ("open", "Under way"),
                    ("done", "Done"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                ],
                max_length=12,
                verbose_name="status",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.PartitionIndex(
                fields=["state", "policy", "partition", "updated_at"], name="resilient_job_partition"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.SparseIndex(
                fields=["unmerged"], name="resilient_job_unmerged"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.SparseIndex(
                fields=["fanout", "state", "waiting_for", "child_number"], name="resilient_job_child"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.FilledIndex(
                fields=["state", "lane", "tenant_key", "line", "due_at"],
                filled="tenant_key",
                name="resilient_job_group_turns",
                states=["queued", "waiting"],
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_celery_resilient.models.fields.FilledIndex(
                fields=["line", "position", "id"], filled="position", name="resilient_job_line", states=[]
            ),
        ),
        migrations.AddField(
            model_name="fanout",
            name="job",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="fanouts",
                to="django_celery_resilient.job",
            ),
        ),
        migrations.AddField(
            model_name="pendingcheck",
            name="job",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="django_celery_resilient.job",
            ),
        ),
        migrations.AddField(
            model_name="signal",
            name="job",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="signals",
                to="django_celery_resilient.job",
            ),
        ),
        migrations.AddIndex(
            model_name="fanout",
            index=models.Index(fields=["job", "slot"], name="resilient_fanout_step"),
        ),
        migrations.AddIndex(
            model_name="fanout",
            index=models.Index(fields=["job", "status"], name="resilient_fanout_status"),
        ),
        migrations.AddIndex(
            model_name="signal",
            index=models.Index(fields=["job", "gate", "id"], name="resilient_signal_pending"),
        ),
        migrations.AddConstraint(
            model_name="signal",
            constraint=models.UniqueConstraint(fields=("job", "identity"), name="resilient_signal_identity"),
        ),
        migrations.AddField(
            model_name="minutestats",
            name="dropped",
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.RenameField("ChordPart", "roll", "header"),
        migrations.RenameIndex("Job", "resilient_job_filters", "resilient_job_shelf"),
        migrations.RenameIndex("Job", "resilient_job_wait_filters", "resilient_job_wait_shelf"),
        migrations.RenameIndex("DeadLetter", "resilient_letter_filters", "resilient_letter_shelf"),
        # These stay last: they need the finished tables, and in reverse the refusal must come first.
        _run(steps.add_sqlite_trigger, steps.drop_sqlite_trigger),
        _run(steps.match_character_sets, atomic=False),
        _run(_NOTHING, steps.prepare_to_reverse),
    ]
