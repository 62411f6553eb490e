from concurrent.futures import ThreadPoolExecutor

from celery_resilient.core.chords import ChordMember, ChordReturn
from celery_resilient.ledger import ledger
from django_celery_resilient import conf
from django_celery_resilient.ledger import pruning
from django_celery_resilient.models import Chord, ChordPart, Job
from tests.ledger.support import claim, dispatch, kill, store, succeed


def report(job, position, size=2, value=b"1"):
    member = ChordMember("group", job.labels.task_id, job.id)
    ledger().chords.note(member, None if value else "the header")
    return ledger().chords.record(member, ChordReturn(member.task_id, position, value), size)


def members(count):
    return [claim(task_id=f"member {count - number}", group_id="group") for number in range(count)]


def test_of_members_that_return_together_one_gets_all_the_results_in_order():
    jobs = members(8)
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda at: report(jobs[at], at, 8, bytes([at + 1])), range(8))
        [returns] = filter(None, answers)
    assert b"".join(each.value for each in returns) == bytes(range(1, 9))


def test_a_return_that_is_repeated_counts_once_and_one_after_the_close_not_at_all():
    first, second = members(2)
    assert (report(first, 0), report(first, 0), len(report(second, 1))) == (None, None, 2)
    ledger().chords.close("group")
    assert (report(first, 0), report(second, 1), Chord.objects.count()) == (None, None, 0)


def test_a_member_that_was_added_later_is_waited_for():
    first, second = members(2)
    [added] = store(task_id="added", group_id="group")
    assert (report(first, 0), report(second, 1), len(report(added, 1))) == (None, None, 3)


def test_a_result_outlives_its_job_until_the_body_is_sent(time):
    first, second = members(2)
    report(first, 0), succeed(first, keep=1)
    time.now += 60
    dispatch()
    assert (Job.objects.count(), len(report(second, 1))) == (1, 2)
    ledger().chords.close("group")
    assert list(ChordPart.objects.values_list("task_id", "value")) == [(second.labels.task_id, None)]


def test_a_silent_chord_is_pruned_only_once_no_member_can_be_replayed(time):
    [dead] = members(1)
    report(dead, 0, value=None), kill(dead)
    for kept in (1, 0):
        time.now += conf.KEEP_CLOSED + 1
        pruning.prune_records()
        assert (Chord.objects.count(), ChordPart.objects.count()) == (kept, kept)
        Job.objects.all().delete()
