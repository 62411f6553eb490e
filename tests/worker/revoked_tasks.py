from celery import shared_task, signals

from celery_resilient import Policy, ResilientTask
from tests.project.journal import note, read
from tests.support.stack import eventually


@shared_task(base=ResilientTask, policy=Policy("at once", delay=0))
def work(name, then="succeed"):
    """The first run ends as `then` says, once the test lets it. Later runs succeed."""
    if note(name) == 1 and then != "succeed":
        eventually(lambda: read(f"{name} may go on"))
        if then != "return":
            raise {"blip": ConnectionError, "bug": KeyError}[then]
    return name


@shared_task(base=ResilientTask, bind=True)
def naps_on_replay(self, name):
    if note(name) == 1:
        raise KeyError
    self.snooze(3600)


def _note_revoked(request, terminated, **_):
    note(f"revoked {request.id}", terminated=terminated)


@signals.worker_init.connect
def _rig_worker(sender, **_):
    if __name__ in sender.app.conf.include:
        signals.task_revoked.connect(_note_revoked)
