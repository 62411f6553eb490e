"""The subcommands of `manage.py resilient`, by subject."""

from django_celery_resilient.management.subcommands import (
    encryption,
    gates,
    jobs,
    letters,
    listing,
    maintenance,
    policies,
    queues,
    show,
    signalling,
)
from django_celery_resilient.management.subcommands.base import Subcommand

SUBCOMMANDS: dict[str, type[Subcommand]] = {
    "list": listing.List,
    "scheduled": listing.Scheduled,
    "queues": queues.Queues,
    "show": show.Show,
    "replay": letters.Replay,
    "edit": letters.Edit,
    "discard": letters.Discard,
    "run-now": jobs.RunNow,
    "postpone": jobs.Postpone,
    "signal": signalling.Signal,
    "cancel": jobs.Cancel,
    "purge": jobs.Purge,
    "move": queues.Move,
    "export": queues.Export,
    "stop": maintenance.Stop,
    "continue": maintenance.Continue,
    "pause": gates.PauseJobs,
    "resume": gates.Resume,
    "reset": gates.Reset,
    "policies": policies.Policies,
    "audit": policies.Audit,
    "health": maintenance.Health,
    "prune": maintenance.Prune,
    "erase": maintenance.Erase,
    "rotate-keys": encryption.RotateKeys,
}
