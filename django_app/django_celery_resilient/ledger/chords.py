"""Which members each chord has counted, and their results until its body is sent."""

from django.db.models import Exists, F, OuterRef, QuerySet

from celery_resilient.core import clock, encryption
from celery_resilient.core.chords import ChordMember, ChordReturn
from celery_resilient.core.states import CLOSED, UNFINISHED
from celery_resilient.core.text import label
from django_celery_resilient import conf, times
from django_celery_resilient.ledger.connection import session
from django_celery_resilient.ledger.session import BATCH, Session
from django_celery_resilient.models import Chord, ChordPart, Job


def note(member: ChordMember, header: str | None) -> tuple[bool, str | None]:
    fresh = {"job_id": member.job_id, "failed": header is not None, "closed": False, "header": None}
    with session() as db:
        part = _part(db, member).defer("value").first()
        if header:
            _chord(db, member).filter(header="").update(header=encryption.encrypt(header))
        if part is None:
            db.insert_missing(ChordPart, [_key(member) | fresh])
            return False, None
        if part.job_id.hex != member.job_id and not _awaits_a_replay(db, part):
            _part(db, member).update(**fresh)  # The same chord has been sent a second time.
            return False, None
        if not part.has_failed or part.closed:
            return True, None
        shared = db.rows(Chord).filter(pk=part.group_id).values_list("header", flat=True).first()
        return True, encryption.decrypt(part.header or shared or "")


def record(member: ChordMember, returned: ChordReturn, size: int) -> list[ChordReturn] | None:
    with session() as db, db.atomic():
        part = _part(db, member).select_for_update().values_list("closed", "recorded").first()
        if part is None or part[0]:
            return None
        _part(db, member).update(recorded=True, position=returned.position, value=returned.value)
        chord = _chord(db, member)
        # The row's lock puts the members in line, so that the last of them sees all the others.
        changes = {"recorded": F("recorded") + (0 if part[1] else 1), "updated_at": times.now()}
        chord.update(**changes | ({"size": size} if size else {}))
        known_size, recorded = chord.values_list("size", "recorded").get()
        return _returns(db, label(member.group_id)) if 0 < known_size <= recorded else None


def close(group_id: str) -> None:
    with session() as db, db.atomic():
        parts = db.rows(ChordPart).filter(group_id=label(group_id))
        parts.update(closed=True, recorded=False, value=None, header=None)
        parts.filter(~Exists(db.rows(Job).filter(pk=OuterRef("job_id")))).delete()
        db.rows(Chord).filter(pk=label(group_id)).delete()


def run_id(group_id: str) -> str:
    with session() as db:
        parts = db.rows(ChordPart).filter(group_id=label(group_id)).order_by("task_id")
        return str(parts.values_list("job_id", flat=True).first())


def prune(db: Session) -> None:
    """Delete chords that have long been silent, and have no member that waits or could be replayed."""
    silent = db.rows(Chord).filter(updated_at__lt=times.now(-conf.KEEP_CLOSED)).order_by("updated_at")
    for group_id in silent.values_list("pk", flat=True)[:BATCH]:
        jobs, parts = db.rows(Job).exclude(state__in=CLOSED), db.rows(ChordPart).filter(group_id=group_id)
        if jobs.filter(group_id=group_id).exists() or jobs.filter(pk__in=parts.values("job_id")).exists():
            db.rows(Chord).filter(pk=group_id).update(updated_at=times.now())
            continue
        parts.delete()
        db.rows(Chord).filter(pk=group_id).delete()


def _key(member: ChordMember) -> dict[str, str]:
    return {"group_id": label(member.group_id), "task_id": label(member.task_id)}


def _part(db: Session, member: ChordMember) -> QuerySet[ChordPart]:
    return db.rows(ChordPart).filter(**_key(member))


def _chord(db: Session, member: ChordMember) -> QuerySet[Chord]:
    """The member's chord, which is made if it is missing."""
    group_id = label(member.group_id)
    db.insert_missing(Chord, [{"group_id": group_id, "header": "", "updated_at": db.time(clock.now())}])
    return db.rows(Chord).filter(pk=group_id)


def _awaits_a_replay(db: Session, part: ChordPart) -> bool:
    """Whether it failed for another job's sake, as the last link of a chain does, or has been replayed."""
    stays_dead = db.rows(Job).filter(pk=part.job_id, task_id=part.task_id, replays=0)
    return part.has_failed and not part.closed and not stays_dead.exists()


def _returns(db: Session, group_id: str) -> list[ChordReturn] | None:
    """The members' returns in order. None while one that `add_to_chord` has added is still to return."""
    parts = db.rows(ChordPart).filter(group_id=group_id, recorded=True)
    unfinished = db.rows(Job).filter(group_id=group_id, state__in=UNFINISHED)
    if unfinished.exclude(task_id__in=parts.values("task_id")).exists():
        return None
    in_order = parts.order_by(F("position").asc(nulls_last=True), "task_id")
    return [
        ChordReturn(task_id, position, None if value is None else bytes(value))
        for task_id, position, value in in_order.values_list("task_id", "position", "value")
    ]
