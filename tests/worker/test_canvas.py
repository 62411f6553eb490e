"""Chains, groups, chords, links and `replace` through retries, crashes, duplicates and replays."""

from unittest import mock

import pytest
from celery import chain, chord, current_app, group
from django_celery_results.models import ChordCounter, TaskResult

from celery_resilient.celery import chord_sizes
from celery_resilient.sending import delay
from django_celery_resilient.models import Chord, ChordPart, DeadLetter, Job
from django_celery_resilient.operations import letters
from tests.project.journal import note, read
from tests.support.stack import eventually
from tests.worker import canvas_tasks as tasks
from tests.worker.outcomes import all_settled, job_in, letter_of, replay, stored, value_of


@pytest.fixture(scope="module", autouse=True, params=["redis", "django-db"])
def backend(request, open_shared_stack, redis):
    url = redis.fresh_url() if request.param == "redis" else request.param
    stack = open_shared_stack(tasks, backend=url, celery={"worker_lost_wait": 0.1})
    stack.start_worker(concurrency=3)
    yield request.param
    stack.kill_all()


class Cast:
    """Signatures whose journal names are this test's own."""

    def __init__(self, prefix):
        self.prefix = prefix

    def __call__(self, role, *values, script=(), task=tasks.add):
        return task.s(*values, name=self.name(role), **({"script": script} if script else {}))

    def name(self, role):
        return f"{self.prefix} {role}"

    def runs(self, *roles):
        all_settled()
        return [len(read(self.name(role))) for role in roles]

    def given(self, role):
        return [run.values for run in read(self.name(role))]

    def let_go(self, role):
        note(f"{self.name(role)} may go on")

    def letter(self, role):
        return job_in("dead", arguments__contains=repr(self.name(role))).letter


@pytest.fixture
def cast(request):
    return Cast(request.node.name)


def expire_results():
    """What the backend does after `result_expires`."""
    TaskResult.objects.all().delete()
    if client := getattr(current_app.backend, "client", None):
        client.delete(*client.keys("celery-task*"))


def lose_everything():
    ChordCounter.objects.all().delete()
    expire_results()


def lose_the_results():
    """The backend keeps the chord's size."""
    TaskResult.objects.all().delete()
    if client := getattr(current_app.backend, "client", None):
        client.delete(*(key for key in client.keys("celery-task*") if not key.endswith(b".s")))


def sent_without_size(workflow):
    """As the first release sends it, and a producer without this package."""
    with mock.patch.object(chord_sizes, "_note"):
        return workflow.delay()


def test_a_chain_goes_on_through_a_retry_and_a_crash(cast):
    result = chain(cast("a", 1, script=["outage"]), cast("b", 2, script=["crash"]), cast("c", 3)).delay()
    assert value_of(result) == 6
    assert cast.runs("a", "b", "c") == [2, 2, 1]


def test_a_group_and_its_chord_go_on_through_a_retry_and_a_crash(cast):
    header = group(cast("a", 1, script=["outage", "outage"]), cast("b", 2, script=["crash"]), cast("c", 3))
    assert value_of(chord(header, cast("body")).delay()) == 6
    assert cast.runs("a", "b", "c", "body") == [3, 2, 1, 1]
    assert cast.given("body") == [[[1, 2, 3]]]


def test_every_message_delivered_twice_doubles_nothing(cast):
    assert "twice" in cast.prefix
    workflow = (
        cast("first", 1)
        | group(cast("a", 1, script=["outage"]), cast("b", 2))
        | cast("body")
        | cast("last", 5)
    )
    with tasks.doubling():
        result = workflow.delay()
    assert value_of(result) == 10
    assert cast.runs("first", "a", "b", "body", "last") == [1, 2, 1, 1, 1]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_crash_as_successors_are_sent_neither_drops_nor_doubles_them(cast, moment):
    for role in ("callback", "next", "b"):
        tasks.set_trap(moment, cast.name(role))
    first = cast("first", 1).set(link=[cast("callback")])
    result = (first | cast("next", 1) | group(cast("a", 1), cast("b", 2)) | cast("body")).delay()
    assert value_of(result) == 7
    assert cast.runs("first", "callback", "next", "a", "b", "body") == [1] * 6
    assert all(tasks.sprung(moment, cast.name(role)) for role in ("callback", "next", "b"))


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_crash_between_the_last_count_and_the_body_sends_the_body_once(cast, moment):
    tasks.set_trap(moment, cast.name("body"))
    assert value_of(chord([cast("a", 1), cast("b", 2)], cast("body")).delay()) == 3
    assert cast.runs("a", "b", "body") == [1, 1, 1]
    assert tasks.sprung(moment, cast.name("body"))


def test_a_member_that_tells_its_failure_again_counts_once(cast):
    tasks.set_trap("after", tasks.queued_errback.name)
    dying = cast("a", 1, script=["bug"]).on_error(tasks.queued_errback.s())
    result = chord([dying, cast("b", 2, script=["wait"])], cast("body")).delay()
    letter = cast.letter("a")
    assert tasks.sprung("after", tasks.queued_errback.name)
    replay(letter)
    job_in("succeeded", pk=letter.job_id)
    cast.let_go("b")
    assert value_of(result) == 3
    assert cast.runs("a", "body") == [2, 1]
    assert len(read(f"errback of {letter.task_id}")) == 1


def test_errbacks_fire_once_when_the_job_dies_and_never_before(cast):
    errbacks = [cast("called", task=tasks.errback), tasks.queued_errback.s()]
    recovers = cast("recovers", script=["outage", "crash"]).apply_async(link_error=errbacks)
    dies = cast("dies", script=["outage"] * 3).apply_async(link=cast("callback"), link_error=errbacks)
    value_of(recovers), letter_of(dies)
    [called] = read(cast.name("called"))
    assert (called.task_id, called.error) == (dies.id, "ConnectionError")
    eventually(lambda: read(f"errback of {dies.id}"))
    assert cast.runs("callback") == [0]
    assert [len(read(f"errback of {result.id}")) for result in (recovers, dies)] == [0, 1]


@pytest.mark.parametrize(
    ("form", "expected"), [("task", 102), ("chain", 112), ("group", 112), ("chord", 112)]
)
def test_a_replaced_task_hands_on_its_place_in_a_chord(cast, form, expected):
    member = tasks.replaced.s(1, name=cast.name("replaced"), by=form)
    assert value_of(chord([member, cast("other", 100)], cast("body")).delay()) == expected
    assert cast.runs("replaced", "replaced 1", "body") == [1, 2, 1]


def test_a_replacement_runs_once_though_its_sender_crashed_and_ran_again(cast):
    tasks.set_trap("after", cast.name("replaced 1"))
    result = (tasks.replaced.s(1, name=cast.name("replaced"), by="task") | cast("next", 5)).delay()
    assert value_of(result) == 7
    assert cast.runs("replaced", "replaced 1", "next") == [2, 2, 1]


def test_replaying_a_dead_link_finishes_its_chain(cast):
    result = chain(cast("a", 1), cast("b", 2, script=["bug"]), cast("c", 3)).delay()
    letter = cast.letter("b")
    assert isinstance(value_of(result, "FAILURE"), KeyError)
    replay(letter)
    assert value_of(result) == 6
    assert cast.runs("a", "b", "c") == [1, 2, 1]


@pytest.mark.parametrize("body", [tasks.add, tasks.plain_add], ids=["tracked", "plain"])
def test_replaying_a_dead_member_finishes_its_chord_and_what_follows(cast, body):
    header = [cast("a", 1), cast("b", 2, script=["bug", "bug"]), cast("c", 3)]
    rest = cast("body", task=body) | cast("last", 4)
    result = chord(header, rest.on_error(cast("errback", task=tasks.errback))).delay()
    value_of(result, "FAILURE")
    replay(cast.letter("b"))
    eventually(lambda: cast.runs("b") == [2])
    replay(cast.letter("b"))
    assert value_of(result) == 10
    assert cast.runs("a", "b", "c", "body", "last", "errback") == [1, 3, 1, 1, 1, 1]
    assert cast.given("body") == [[[1, 2, 3]]]


def test_a_body_that_is_a_group_is_not_left_revoked_by_the_chords_failure(cast):
    chord([cast("a", 1, script=["bug"]), cast("b", 2)], group(cast("x"), cast("y"))).delay()
    letter = cast.letter("a")
    eventually(lambda: cast.runs("b") == [1])
    replay(letter)
    eventually(lambda: cast.runs("x", "y") == [1, 1])


def test_replaying_a_dead_link_inside_a_header_chain_finishes_the_chord(cast):
    header = [chain(cast("a", 1), cast("b", 2, script=["bug"]), cast("c", 3)), cast("other", 10)]
    result = chord(header, cast("body")).delay()
    value_of(result, "FAILURE")
    replay(cast.letter("b"))
    assert value_of(result) == 16
    assert cast.runs("a", "b", "c", "other", "body") == [1, 2, 1, 1, 1]


def test_a_member_that_died_before_the_chord_had_a_size_is_replayed_too(cast):
    def members():
        yield cast("a", 1, script=["bug"])
        yield cast("b", 2)
        if current_app.conf.result_backend != "django-db":  # It reads the whole header before it sends any.
            cast.letter("a")
        yield cast("c", 3)

    with mock.patch.object(delay, "_BULK", 1):  # As if the header were longer than one bulk write.
        result = chord(members(), cast("body")).delay()
    value_of(result, "FAILURE")
    replay(cast.letter("a"))
    assert value_of(result) == 6


@pytest.mark.parametrize("together", [True, False], ids=["together", "in turn"])
def test_the_body_waits_for_both_of_two_dead_members(cast, together):
    result = chord(
        [cast("a", 1, script=["bug"]), cast("b", 2, script=["bug"]), cast("c", 3)], cast("body")
    ).delay()
    first, second = cast.letter("a"), cast.letter("b")
    value_of(result, "FAILURE")
    if together:
        replay(first, second)
    else:
        replay(first)
        assert cast.runs("a", "body") == [2, 0]
        replay(second)
    assert value_of(result) == 6
    assert cast.runs("body") == [1]


def test_a_member_replayed_while_its_sibling_runs_fails_nothing(cast):
    body = cast("body").on_error(cast("errback", task=tasks.errback))
    result = chord([cast("a", 1, script=["bug"]), cast("slow", 2, script=["wait"])], body).delay()
    letter = cast.letter("a")
    replay(letter)
    job_in("succeeded", pk=letter.job_id)
    assert stored(result)["status"] == "PENDING"
    cast.let_go("slow")
    assert value_of(result) == 3
    assert cast.runs("body", "errback") == [1, 0]


def test_a_chord_fails_when_a_replay_that_outlived_its_siblings_dies(cast):
    header = [cast("a", 1, script=["bug", "outage", "wait, then bug"]), cast("slow", 2, script=["wait"])]
    result = chord(header, cast("body")).delay()
    replay(cast.letter("a"))
    eventually(lambda: len(cast.given("a")) == 3)
    cast.let_go("slow")
    job_in("succeeded", task_id=result.parent[1].id)
    cast.let_go("a")
    value_of(result, "FAILURE")
    replay(cast.letter("a"))
    assert value_of(result) == 3


def test_a_replay_after_the_results_are_gone_makes_the_body_a_letter(cast):
    result = sent_without_size(chord([cast("a", 1, script=["bug"]), cast("b", 2)], cast("body")))
    letter = cast.letter("a")
    value_of(result, "FAILURE"), all_settled()
    expire_results()
    replay(letter)
    broken = letter_of(result)
    assert (broken.reason, broken.task_name) == ("chord_broken", tasks.add.name)
    assert "are gone" in str(value_of(result, "FAILURE"))
    assert (cast.runs("body"), DeadLetter.objects.get(pk=letter.pk).status) == ([0], "resolved")

    assert DeadLetter.objects.filter(pk=broken.pk).replay() == 0
    letters.edit_arguments(broken, [[1, 2]], {"name": cast.name("body")})
    assert value_of(result) == 3


@pytest.mark.parametrize("form", [chain, group])
def test_a_broken_chords_body_of_several_tasks_is_one_letter(cast, form):
    sent_without_size(chord([cast("a", 1, script=["bug"]), cast("b", 2)], form(cast("x"), cast("y", 10))))
    letter = cast.letter("a")
    all_settled()
    expire_results()
    replay(letter)
    broken = job_in("dead", task_name="celery.accumulate").letter
    assert (broken.reason, cast.runs("x", "y")) == ("chord_broken", [0, 0])
    letters.edit_arguments(broken, [[1, 2]], {"index": 0})
    eventually(lambda: cast.runs("x", "y") == [1, 1])
    assert cast.given("x") == [[[1, 2]]]


def test_a_member_that_waited_longer_than_the_results_last_makes_the_body_a_letter(cast):
    result = sent_without_size(chord([cast("late", 1, script=["snooze"]), cast("b", 2)], cast("body")))
    late = job_in("waiting", task_id=result.parent[0].id)
    job_in("succeeded", task_id=result.parent[1].id)
    expire_results()
    long_ago = late.started_at.replace(year=2020, day=1)
    Job.objects.filter(pk=late.pk).update(started_at=long_ago, due_at=long_ago)
    assert letter_of(result).reason == "chord_broken"
    value_of(result, "FAILURE")


@pytest.mark.parametrize("loss", [lose_everything, lose_the_results])
@pytest.mark.parametrize("header_as", [list, iter])
def test_the_body_runs_though_the_backend_loses_its_data(cast, loss, header_as):
    header = [cast("a", 1), cast("slow", 2, script=["wait"]) | cast("b", 10), cast("c", 3) | cast("d", 20)]
    result = chord(header_as(header), cast("body", task=tasks.plain_add)).delay()
    for role in ("a", "d"):
        job_in("succeeded", task_id=result.parent["ad".index(role) * 2].id)
    loss()
    cast.let_go("slow")
    assert value_of(result) == 36
    assert (cast.runs("body"), cast.given("body")) == ([1], [[[1, 12, 23]]])
    assert not Chord.objects.filter(pk=result.parent.id).exists()
    assert not ChordPart.objects.filter(group_id=result.parent.id).exclude(value=None).exists()


def test_a_chord_in_a_chain_runs_though_the_backend_forgot_it_before_any_member_returned(cast):
    header = group(cast("a", 1, script=["wait"]), cast("b", 2, script=["wait"]))
    result = (cast("first", 1) | header | cast("body") | cast("last", 5)).delay()
    eventually(lambda: cast.given("a") and cast.given("b"))
    lose_everything()
    cast.let_go("a"), cast.let_go("b")
    assert value_of(result) == 10


def test_a_chord_that_the_backend_forgot_still_fails_and_is_finished_by_a_replay(cast):
    body = cast("body").on_error(cast("errback", task=tasks.errback))
    result = chord([cast("a", 1, script=["wait, then bug"]), cast("b", 2)], body).delay()
    job_in("succeeded", task_id=result.parent[1].id)
    lose_everything()
    cast.let_go("a")
    value_of(result, "FAILURE")
    letter = cast.letter("a")
    lose_everything()
    replay(letter)
    assert value_of(result) == 3
    assert cast.runs("body", "errback") == [1, 1]


def test_a_forgotten_chord_whose_results_are_nested_makes_the_body_a_letter(cast):
    nested = cast("a", 1, script=["wait"]) | group(cast("x"), cast("y"))
    result = chord([nested, cast("b", 2)], cast("body")).delay()
    job_in("succeeded", task_id=result.parent[1].id)
    lose_everything()
    cast.let_go("a")
    assert letter_of(result).reason == "chord_broken"


def test_a_chord_with_a_plain_member_is_left_to_the_backend(cast):
    result = chord([cast("a", 1, script=["bug"]), cast("b", 2, task=tasks.plain_add)], cast("body")).delay()
    value_of(result, "FAILURE")
    replay(cast.letter("a"))
    assert value_of(result) == 3


def test_dead_members_share_one_copy_of_the_header(cast):
    result = chord([cast(f"m{number}", script=["bug"]) for number in range(4)], cast("body")).delay()
    value_of(result, "FAILURE"), all_settled()
    assert Chord.objects.get(pk=result.parent.id).header
    parts = ChordPart.objects.filter(group_id=result.parent.id).values_list("failed", "header", "value")
    assert list(parts) == [(True, None, None)] * 4


def test_a_failed_chord_that_the_first_release_stored_is_finished_by_a_replay(cast):
    result = sent_without_size(chord([cast("a", 1, script=["bug"]), cast("b", 2)], cast("body")))
    value_of(result, "FAILURE"), all_settled()
    stored_chord = Chord.objects.get(pk=result.parent.id)
    parts = ChordPart.objects.filter(group_id=stored_chord.pk, failed=True)
    assert parts.update(failed=False, header=stored_chord.header) == 1
    stored_chord.delete()
    replay(cast.letter("a"))
    assert value_of(result) == 3


@pytest.mark.parametrize("inner_body", ["task", "chain"])
def test_a_death_in_an_inner_chord_fails_the_outer_one_until_it_is_replayed(cast, inner_body):
    body = cast("inner") if inner_body == "task" else cast("inner") | cast("inner last")
    inner = chord([cast("a", 1, script=["bug"]), cast("b", 2, script=["outage"])], body)
    outer_body = cast("outer").on_error(cast("errback", task=tasks.errback))
    result = chord([inner, cast("c", 10)], outer_body).delay()
    value_of(result, "FAILURE")
    assert cast.runs("errback", "inner", "outer") == [1, 0, 0]
    replay(cast.letter("a"))
    assert value_of(result) == 13
    assert cast.runs("errback", "inner", "outer") == [1, 1, 1]


def test_a_member_revoked_while_it_waits_fails_its_chord(cast):
    result = chord([cast("a", 1, script=["snooze"]), cast("b", 2)], cast("body")).delay()
    job_in("waiting", task_id=result.parent[0].id)
    result.parent[0].revoke()
    value_of(result, "FAILURE")
    assert cast.runs("a", "body") == [1, 0]


def test_chunks_and_maps_work_as_in_celery(cast):
    result = tasks.total_of.chunks([(1, 2), (3, 4), (5, 6)], 2).group().delay()
    assert [value_of(chunk) for chunk in result] == [[3, 7], [11]]
