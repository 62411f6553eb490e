"""Handing jobs back to the broker as ordinary Celery messages, so that a project can leave."""

from collections import defaultdict
from collections.abc import Sequence
from uuid import UUID

from celery import Celery
from django.db.models import Exists, OuterRef, Q, QuerySet
from kombu import Producer

from celery_resilient.core.decision import Cause
from celery_resilient.core.lanes import Lane
from celery_resilient.core.records import Claim, Finished
from celery_resilient.core.states import PENDING, State
from celery_resilient.execution import describe
from celery_resilient.policy import DEFAULTS
from celery_resilient.sending.wakeups import as_operational_errors
from celery_resilient.worker.publisher import publish
from django_celery_resilient.ledger import revocations, transitions
from django_celery_resilient.ledger.connection import joined, session, write_alias
from django_celery_resilient.ledger.session import Statement
from django_celery_resilient.models import Action, Job, Step
from django_celery_resilient.operations import audit, bulk

HAS_STEPS = Q(Exists(Step.objects.filter(job=OuterRef("pk"), status=Step.Status.DONE)))
"""A message carries no steps, so such a job would repeat them."""

NEEDS_THE_LEDGER = (
    Q(parent__isnull=False)
    | Q(waiting_for__in=(Cause.SIGNAL, Cause.CHILDREN))
    | Q(cancel_requested_at__isnull=False)
)
"""A child, a job that waits for a signal or for its children, or one that is being cancelled."""

_HOLDER = "export"


def of_app(jobs: QuerySet[Job], app: Celery) -> QuerySet[Job]:
    """Leave out the jobs of other Celery apps, which may have other brokers."""
    with joined(), session() as db:
        return jobs.using(write_alias()).filter(revocations.of_app(db, describe.app_name(app)))


def exportable(*, held: bool, with_steps: bool) -> Q:
    states = PENDING if held else (State.QUEUED, State.WAITING)
    return Q(state__in=states) & ~NEEDS_THE_LEDGER & (Q() if with_steps else ~HAS_STEPS)


def export(
    app: Celery,
    jobs: QuerySet[Job],
    *,
    held: bool = False,
    with_steps: bool = False,
    actor: str = "",
    progress: bulk.Progress | None = None,
) -> int:
    """Publish the jobs that wait, close them as published, and count them.

    If the broker fails, it raises Kombu's `OperationalError`, and the jobs that were not published stay.
    """
    wanted, exported = exportable(held=held, with_steps=with_steps), 0
    with app.connection_for_write(transport_options={"confirm_publish": True}) as connection, joined():
        producer = Producer(connection.ensure_connection(max_retries=0).default_channel, auto_declare=False)
        for page in bulk.pages(of_app(jobs, app).filter(wanted)):
            exported += _export_page(app, producer, page, wanted, actor)
            if progress:
                progress(len(page))
    return exported


def _export_page(app: Celery, producer: Producer, job_ids: Sequence[UUID], wanted: Q, actor: str) -> int:
    """One transaction claims and closes the jobs, so an export that is killed leaves them as they were."""
    published: list[Finished] = []
    failure = None
    with bulk.writing(using := write_alias()):
        locked = Job.objects.using(using).select_for_update().filter(wanted, pk__in=job_ids).order_by("pk")
        jobs = Job.objects.using(using).filter(pk__in=list(locked.values_list("pk", flat=True)))
        transitions.make_due(jobs.filter(state=State.HELD))
        while failure is None and (claims := _claim(jobs)):
            for at, claim in enumerate(claims):
                try:
                    with as_operational_errors(producer):
                        publish(app, producer, claim)
                except Exception as error:
                    failure = error
                    transitions.unclaim([each.job for each in claims[at:]])
                    break
                published.append(
                    Finished.of(claim.job, State.PUBLISHED, DEFAULTS.keep_succeeded, has_steps=True)
                )
        audit.record_jobs(using, Action.Verb.EXPORT, [UUID(each.job_id) for each in published], actor)
        transitions.finish(published)
    if failure:
        raise failure
    return len(published)


def _claim(jobs: QuerySet[Job]) -> list[Claim]:
    """Claim the jobs, due or not, oldest first. Very large ones take several calls."""
    lanes = defaultdict(list)
    unclaimed = jobs.filter(state__in=(State.QUEUED, State.WAITING))
    for pk, state, *lane in unclaimed.values_list("pk", "state", "lane", *Lane._fields[2:]):
        lanes[Lane(State(state), *lane)].append(pk.hex)
    claims = []
    with session() as db:
        for lane, ids in lanes.items():
            among = db.among(ids)
            claims += transitions.claim(
                db, lane, _HOLDER, len(ids), Statement(f'"id" {among.sql}', among.params)
            )
    return sorted(claims, key=lambda claim: claim.due_at)
