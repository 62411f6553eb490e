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
            model_name="replaybatch",
            name="paced_until",
            field=models.DateTimeField(blank=True, null=True),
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
        # These two stay last: the first must see every new table, and the second runs first in reverse.
        _run(steps.match_character_sets, atomic=False),
        _run(_NOTHING, steps.prepare_to_reverse),
    ]
