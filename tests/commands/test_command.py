import io
import re
import subprocess
import sys

import pytest
from django.core.management import CommandError

from celery_resilient.masking import MASK
from django_celery_resilient import times
from django_celery_resilient.management.subcommands.base import require_known
from django_celery_resilient.models import (
    Action,
    Attempt,
    Circuit,
    DeadLetter,
    Job,
    Pause,
    PolicyChange,
    ReplayBatch,
    RetryPolicy,
    Worker,
)
from django_celery_resilient.operations import batches, gates
from tests.admin.support import text, url
from tests.commands import shop
from tests.commands.shop import fresh

CHANGES = [
    "replay --all",
    "replay --reason Exhausted --background",
    "discard --key order-7 --note why",
    "edit {letter} --args [8]",
    "run-now --state waiting",
    "postpone --all --for 2h",
    "postpone --all --not-before 2h",
    "cancel --policy shop-erp",
    "signal approval --all",
    "purge --force",
    "move --state waiting --to other --force",
    "stop {batch}",
    "pause --task shop.send --for 2h",
    "resume --policy shop-erp",
    "reset --policy shop-erp",
    "prune",
    "erase done",
    "policies shop-erp --set delay=1m",
]


def everything():
    models = (Action, Circuit, DeadLetter, Job, Pause, ReplayBatch, RetryPolicy)
    return [list(model.objects.values()) for model in models]


@pytest.fixture
def one_of_each(ledger):
    shop.job()
    shop.job("succeeded", key="done", due_at=times.now(-1))
    shop.open_circuit()
    gates.pause(policy="shop-erp")
    return {"letter": shop.letter().pk, "batch": batches.start({}).pk}


@pytest.mark.parametrize("line", CHANGES)
def test_a_dry_run_counts_what_the_real_run_changes_and_audits(resilient, one_of_each, line):
    arguments, before = line.format(**one_of_each).split(), everything()
    assert resilient(*arguments, "--dry-run", "--json")["count"] == 1
    assert everything() == before
    assert resilient(*arguments, "--json", "--actor", "ann")["count"] == 1
    assert Action.objects.last().actor == "ann"


@pytest.mark.parametrize(
    ("what", "word"),
    {
        "letters": "exhausted",
        "groups": "k1",
        "jobs": "succeeded",
        "Breakers": "open",
        "pauses": "shop-erp",
        "batches": "trying",
        "actions": "start_batch",
        "workers": "None.",
    }.items(),
)
def test_every_list_prints_as_a_table_and_as_json(resilient, one_of_each, what, word):
    assert word in resilient("list", what)
    assert bool(resilient("list", what, "--json")) == (what != "workers")


def test_lists_take_the_admins_filters_and_say_when_there_is_more(resilient):
    old, *new = shop.letter(died_at=times.now(-9000)), *shop.letters(2)
    closed = shop.letter(status="resolved", key="order-9")

    def ids(*filters):
        return {row["id"] for row in resilient("list", *filters, "--json")}

    assert ids("--since", "2 Hours ago") == {each.pk for each in new}
    assert ids("--until", "2h") == {old.pk}
    assert ids("-q", "Order 9") == {closed.pk}
    assert "Only the first 2" in resilient("list", "--limit", 2)


def test_scheduled_lists_waiting_jobs_soonest_first(resilient):
    late, soon = shop.job(), shop.job(due_at=times.now(5))
    shop.job("queued")
    assert [row["id"] for row in resilient("scheduled", "--json")] == [str(soon.pk), str(late.pk)]


def test_show_finds_a_job_by_any_of_its_names(resilient):
    letter = shop.letter()
    for name in (letter.pk, letter.job_id, letter.task_id, "Order 7"):
        assert [story["letter"]["id"] for story in resilient("show", name, "--json")] == [letter.pk]


def test_secrets_show_only_when_asked_for_and_that_is_audited(resilient):
    shop.steps(shop.letter(job={"kwargs": {"card": "4242424242"}}).job, a="done")
    for line in ("show order-7", "show order-7 --json", "list --json", "list jobs --json"):
        assert not re.search("4242424242|kept-value", str(resilient(*line.split())))
    assert len(re.findall("4242424242|kept-value", resilient("show", "order-7", "--reveal"))) == 2
    assert Action.objects.get().verb == "reveal"
    assert Action.objects.get().actor.endswith("(command line)")


def test_control_codes_in_a_jobs_text_stay_text(resilient):
    codes = "\x1b[2J\x9b\r\u202e"
    letter = shop.letter(error_message=codes + "\nforged", traceback=f"one\nstatus: forged{codes}", key=codes)
    Attempt.objects.create(job=letter.job, number=1, why=codes, started_at=times.now(), ended_at=times.now())
    for printed in (resilient("list"), resilient("show", letter.pk)):
        assert "\\x1b[2J" in printed
        assert printed.replace("\n", "").isprintable()
        assert not re.search("^(status: )?forged", printed, re.MULTILINE)


def test_replay_says_what_to_be_careful_of(resilient):
    shop.letter(timed_out=True)
    shop.letter(replayable=False)
    assert resilient("replay", "--all").splitlines() == [
        "Letters replayed: 1",
        "Timed out, and may have gone through: 1",
        "Left out, as not replayable or a broken chord that needs `resilient edit`: 1",
    ]


def test_ids_choose_single_rows(resilient):
    first, second = shop.letters(2)
    resilient("discard", first.pk, "--verbosity", 0, "--traceback")
    assert (fresh(first).status, fresh(second).status) == ("discarded", "open")


def test_purge_spares_running_jobs(resilient):
    running, _ = shop.job("running"), shop.job("held")
    assert resilient("purge", "-f", "--json")["count"] == 1
    assert not fresh(running).revoked


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["replay"], "or --all"),
        (["discard", "--task", ""], "Give a value"),
        (["replay", "--reason", "tired"], "not one of"),
        (["replay", "--all", "--per-second", "0", "--dry-run"], "per_second must be"),
        (["cancel", "seven"], "not an id"),
        (["postpone", "--all", "--for", "soon"], "not a duration"),
        (["purge"], "give --force"),
        (["pause"], "or --all"),
        (["pause", "--policy", "shop-erp", "--partition", " "], "--partition is empty"),
        (["pause", "--policy", "Shop-ERP"], "Did you mean 'shop-erp'"),
        (["pause", "--task", "send"], "Did you mean 'shop.send'"),
        (["pause", "--all", "--until", "2001-01-01"], "in the future"),
        (["pause", "--partition", "acme"], "no partition 'acme'"),
        (["postpone", "--all", "--not-before", "yesterday"], "in the future"),
        (["replay", "--all", "--per-second", "fast"], "not a number"),
        (["replay", "--all", "--background"], "already under way"),
        (["policies", "shop-erp", "--set", "fail_on=HTTPError"], "would match no error"),
        (["policies", "shop-erp", "--set", "delays=1,5m"], "is unclear"),
        (["edit", "{letter}", "--args", '[{{"__type__": "bytes", "__value__": 5}}]'], "cannot be sent"),
        (["list", "jobs", "--reason", "exhausted"], "no filter"),
        (["list", "pauses", "--task", "x"], "Filters apply to"),
        (["list", "--limit", "0"], "whole number"),
        (["show", "order-8"], "may not have reached a worker"),
        (["edit", "{letter}", "--args", "[8"], "--args is not JSON"),
        (["edit", "{letter}", "--args", "[]"], "do not fit shop.send"),
        (["erase", " "], "empty"),
        (["resume", "9" * 30], "not an id"),
        (["stop", "9" * 30], "no batch"),
        (["policies", "shop-erp", "--set", "max_atempts=3"], "Did you mean 'max_attempts'"),
        (["policies", "shop-erp", "--set", "max_attempts=0"], "max_attempts must be"),
        (["policies", "shop-erp", "--set", "max_attempts=x"], "max_attempts: .* must be an integer"),
        (["policies", "shop-erp", "--set", "delay=1h"], "longer than max_delay"),
        (["policies", "shop-erp", "--set", "jitter=ful"], "Did you mean 'full'"),
    ],
)
def test_bad_input_is_refused_in_words_and_changes_nothing(resilient, one_of_each, arguments, words):
    before = everything()
    with pytest.raises(CommandError, match=words):
        resilient(*(each.format(**one_of_each) for each in arguments))
    assert everything() == before


def test_a_task_named_without_its_module_is_suggested_in_any_case():
    with pytest.raises(ValueError, match=r"Did you mean 'billing\.invoices\.tasks\.Send'"):
        require_known("tracked task", "Send", ["billing.invoices.tasks.Send"])


def test_erase_fails_while_a_job_of_the_key_is_under_way(resilient):
    shop.job()
    with pytest.raises(CommandError, match="under way: 1"):
        resilient("erase", "order-7")


def test_audit_lists_each_task_with_its_cover_and_its_effective_policy(resilient):
    RetryPolicy.objects.create(name="shop-erp", delay=9)
    rows = {row["task"]: row for row in resilient("audit", "--json")}
    assert [rows[f"shop.{name}"]["by"] for name in ("send", "tracked", "plain")] == [
        "ResilientTask",
        "TrackedTask",
        None,
    ]
    assert (rows["shop.send"]["effective"]["max_attempts"], rows["shop.send"]["effective"]["delay"]) == (6, 9)
    assert re.search(r"shop\.plain +no", resilient("audit"))


def test_policies_are_listed_without_anyone_creating_them(resilient):
    assert re.search(r"shop-erp +6 ", resilient("policies"))
    assert RetryPolicy.objects.get(name="shop-erp").tasks == ["shop.send"]


def test_reverting_a_change_leaves_later_ones_alone(resilient):
    resilient(
        "policies",
        "shop-erp",
        "--set",
        "delays=1m, 5m",
        "on-timeout=Dead letter",
        "breaker=off",
        "timeout=30",
    )
    resilient("policies", "shop-erp", "--set", "max_attempts=2")
    policy = resilient("policies", "shop-erp", "--json")
    assert (policy["delays"], policy["on_timeout"], policy["breaker"]) == ([60, 300], "dead_letter", None)
    assert policy["history"][1]["after"]["timeout"] == 30

    resilient("policies", "shop-erp", "--revert", policy["history"][1]["id"])
    assert resilient("policies", "shop-erp", "--json")["overridden"] == ["max_attempts"]
    resilient("policies", "shop-erp", "--revert", PolicyChange.objects.first().pk)
    assert RetryPolicy.objects.get(name="shop-erp").timeout.total_seconds() == 30


@pytest.fixture
def healthy(ledger):
    Worker.objects.create(
        id="w", slots=1, queues=["celery"], started_at=times.now(), seen_at=times.now(), lease_ends=2**40
    )
    shop.job("queued", queue="restarting", due_at=times.now(-30))
    shop.letter(died_at=times.now(-90_000))
    shop.job(due_at=times.now(-10))
    shop.open_circuit()
    Pause.objects.create(created_at=times.now(-90_000), until=times.now(60))


def test_health_passes_when_nothing_needs_a_person(resilient, healthy):
    assert resilient("health", "--json")["ok"] is True
    with pytest.raises(CommandError, match=r"Unhealthy: overdue$"):
        resilient("health", "--overdue", "5s")


@pytest.mark.parametrize(
    ("check", "trouble"),
    {
        "new_letters": shop.letter,
        "overdue": lambda: shop.job(due_at=times.now(-400)),
        "unclaimed": lambda: shop.job("queued", queue="renamed", due_at=times.now(-61)),
        "stalled": lambda: Worker.objects.update(active_at=times.now(-200)),
        "open_breaker": lambda: shop.open_circuit("a", changed_at=times.now(-2000)),
        "forgotten_pause": lambda: Pause.objects.update(until=None),
        "heartbeats": lambda: (
            Worker.objects.update(lease_ends=0) and Job.objects.filter(state="queued").delete()
        ),
    }.items(),
)
def test_health_fails_on_each_kind_of_trouble(resilient, healthy, check, trouble):
    trouble()
    with pytest.raises(CommandError, match=f"Unhealthy: {check}$"):
        resilient("health")


def test_health_exits_with_2_on_a_database_that_is_not_migrated():
    command = [sys.executable, "-m", "django", "resilient", "health", "--settings", "tests.settings"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 2
    assert ran.stderr.startswith("CommandError: The database is away, or is not migrated")


@pytest.mark.parametrize("is_a_terminal", [True, False])
def test_a_progress_bar_shows_only_on_a_terminal(resilient, monkeypatch, is_a_terminal):
    errors = type("Errors", (io.StringIO,), {"isatty": lambda _: is_a_terminal})()
    monkeypatch.setattr(sys, "stderr", errors)
    shop.letters(3)
    resilient("discard", "--all")
    assert ("/3" in errors.getvalue()) == is_a_terminal


def test_a_dry_run_from_a_step_counts_only_the_jobs_that_reached_it(resilient):
    shop.steps(shop.letter().job, charge="done")
    shop.letter()
    for dry in (["--dry-run"], []):
        report = resilient("replay", "--all", "--from-step", "charge", "--json", *dry)
        assert (report["count"], report["passed_over"]) == (1, 1)


@pytest.mark.parametrize(
    ("typed", "key"), [("chrage", "charge"), ("reserve", "fulfil: run call_the_warehouse('reserve')")]
)
def test_a_step_that_no_job_reached_is_refused_with_the_nearest(resilient, typed, key):
    shop.steps(shop.letter().job, **{key: "done"})
    with pytest.raises(CommandError, match=re.escape(f"Did you mean {key!r}?")):
        resilient("replay", "--all", "--from-step", typed, "--dry-run")


def test_a_name_that_matches_nothing_is_answered_with_the_nearest(resilient):
    shop.letter()
    assert "Did you mean 'shop.send'?" in resilient("replay", "--task", "shop.tasks.send")
    assert "Did you mean" not in resilient("replay", "--task", "shop.send", "--reason", "timeout")


def test_a_replay_warns_of_a_job_that_will_start_over(resilient):
    shop.steps(shop.letter(step="ship").job, charge="done", ship="failed", refund="done")
    assert "runs their finished steps again: 1" in resilient("replay", "--all", "--dry-run")


def test_commands_say_what_a_delay_or_a_cancellation_costs(resilient):
    shop.job(expires_at=times.now(4000)), shop.job(due_at=times.now(9000), replays=1)
    for dry in (["--dry-run"], []):
        first, *notes = resilient("postpone", "--all", "--for", "2h", *dry).splitlines()
        assert first.startswith("Jobs postponed: 0")
        assert notes[1:] == [
            "Left alone, as already due later: 1",
            "Left alone, as they would expire or pass their deadline: 1",
        ]
    assert "pass their deadline while it holds them: 1" in resilient("pause", "--all")
    assert "Replays, whose dead letters open again: 1" in resilient("cancel", "--all")


def test_purge_cancels_no_more_than_it_asked_about(resilient, now, monkeypatch):
    def answer(question):
        assert "Cancel 2 jobs?" in question
        now.time += 5
        shop.job()
        return "y"

    shop.jobs(2)
    monkeypatch.setattr(sys, "stdin", type("Terminal", (), {"isatty": lambda _: True})())
    monkeypatch.setattr("builtins.input", answer)
    assert resilient("purge", "--json")["count"] == 2


def test_actions_are_listed_by_person_with_their_keys(resilient):
    for actor in ("ann", "bob"):
        resilient("discard", shop.letter().pk, "--actor", actor)
    [action] = resilient("list", "actions", "--by", "Ann", "--json")
    assert (action["actor"], action["key"], action["error_type"]) == ("ann", "order-7", "OSError")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"kwargs": {"card": "4242424242"}}, f"order=7\ncard={MASK!r}"),
        ({"arguments": "['é) {', {'a': [1]}, 3] {}"}, "order='é) {'\ncard={'a': [1]}\n3"),
        ({"task_name": "elsewhere", "arguments": "(1,) {'to': 'ann'}"}, "1\nto='ann'"),
        ({"arguments": "(<Order 7>,) {}"}, "(<Order 7>,) {}"),
    ],
)
def test_arguments_are_shown_by_name(resilient, admin_client, fields, named):
    job = shop.job(**fields)
    assert resilient("show", job.pk, "--json")[0]["named_arguments"] == named
    assert f"Arguments {' '.join(named.split())} Secrets" in text(admin_client.get(url("job_change", job.pk)))
