"""Real edits to a module between two runs of one job."""

import importlib
import sys
import textwrap

import pytest

from django_celery_resilient.models import DeadLetter
from django_celery_resilient.operations import letters

HEAD = """
from celery_resilient import step

calls = globals().setdefault("calls", [])

def do(name):
    calls.append(name)
    return name

def body():
"""
BEFORE = """
    a = step.run(lambda: do("a"))
    b = step.run(lambda: do("b"))
    step.delay(60)
    return a, b
"""


class Code:
    def __init__(self, folder):
        self._path, self.module = folder / "deployed.py", None

    def run(self):
        return self.module.body()

    def write(self, body):
        self._path.write_text(HEAD + textwrap.indent(textwrap.dedent(body), "    "))

    def deploy(self, body):
        self.write(body)
        importlib.invalidate_caches()
        self.module = importlib.reload(self.module) if self.module else importlib.import_module("deployed")


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Code(tmp_path)
    del sys.modules["deployed"]


@pytest.fixture
def across(resilient, start, code):
    def run(before, after):
        code.deploy(before)
        result = start(code.run)
        resilient.advance(30)
        code.deploy(after)
        resilient.drain()
        return result

    return run


A, B, SLEEP, END = (line + "\n" for line in BEFORE.strip("\n").splitlines())
NEW = '    step.run(lambda: do("new"))\n'
KEYED = BEFORE.replace('(lambda: do("a"))', '("first", lambda: do("a"))')
SAFE = {
    "lines moved": ("\n\n    # A comment.\n    x = 1\n" + BEFORE, "ab"),
    "reformatted": (BEFORE.replace('(lambda: do("a"))', "(\n        lambda: do('a'),\n    )"), "ab"),
    "a policy given": (BEFORE.replace('do("a")', 'do("a"), policy="default"'), "ab"),
    "a step added first": (NEW + BEFORE, "abnew"),
    "a step added between": (A + NEW + B + SLEEP + END, "abnew"),
    "a step added last": (A + B + SLEEP + NEW + END, "abnew"),
    "a step removed": ('    a = "a"\n' + B + SLEEP + END, "ab"),
    "reordered": (B + A + SLEEP + END, "ab"),
    "the sleep made longer": (BEFORE.replace("60", "600"), "ab"),
}


@pytest.mark.parametrize("edit", SAFE)
def test_a_job_goes_on_with_its_own_values(resilient, code, across, edit):
    after, calls = SAFE[edit]
    assert across(BEFORE, after).get() == ["a", "b"]
    assert ("".join(code.module.calls), resilient.job().waits) == (calls, [60])


def test_swapped_lambdas_each_keep_their_own_value(code, across):
    swapped = A.replace('"a"', '"b"') + B.replace('"b"', '"a"') + SLEEP + END
    assert across(BEFORE, swapped).get() == ["b", "a"]
    assert code.module.calls == ["a", "b"]


def test_a_step_that_was_always_there_runs_after_another_is_removed(code, across):
    across(A + SLEEP + B, SLEEP + B)
    assert code.module.calls == ["a", "b"]


def test_a_step_that_has_not_run_may_be_edited(code, across):
    across(A + SLEEP + B, A + SLEEP + NEW)
    assert code.module.calls == ["a", "new"]


def test_a_step_with_a_key_may_be_edited_freely(code, across):
    assert across(KEYED, KEYED.replace('do("a")', 'do("other")')).get() == ["a", "b"]


TWIN = "    {} = step.run(lambda: do(str(len(calls))))\n"
TWINS = TWIN.format("a") + TWIN.format("b") + SLEEP + END
UNSAFE = {
    "a finished step edited": (BEFORE, BEFORE.replace('do("a")', 'do("a").lower()')),
    "a finished step given a key": (BEFORE, BEFORE.replace('(lambda: do("a"))', '("a", lambda: do("a"))')),
    "a finished poll edited": (A.replace("run", "poll") + SLEEP, NEW.replace("run", "poll") + SLEEP),
    "a step moved to a function": (BEFORE, f"    def first():\n    {A}    first()\n" + B + SLEEP),
    "a finished step's key changed": (KEYED, KEYED.replace("first", "second")),
    "a finished step's key taken away": (KEYED, BEFORE),
    "twins swapped": (TWINS, TWIN.format("b") + TWIN.format("a") + SLEEP + END),
    "a twin added": (TWINS, TWIN.format("c") + TWINS),
    "a key reused for another kind": ('    step.run("k", int)\n' + SLEEP, '    step.delay("k", 1)\n' + SLEEP),
}


@pytest.mark.parametrize("edit", UNSAFE)
def test_an_edit_that_might_repeat_a_step_or_mix_up_values_is_a_letter(resilient, code, across, edit):
    across(*UNSAFE[edit])
    assert resilient.letter().reason == "code_changed"
    assert len(code.module.calls) == UNSAFE[edit][0].count("do(")


def test_twins_survive_an_edit_elsewhere(across):
    assert across(TWINS, NEW + TWINS).get() == ["0", "1"]


def test_such_a_letter_can_start_over_on_the_new_code(resilient, across):
    result = across(BEFORE, BEFORE.replace('do("a")', 'do("c")'))
    resilient.letter()
    letters.replay(DeadLetter.objects.all(), start_over=True)
    resilient.drain()
    assert result.get() == ["c", "b"]


def test_a_file_replaced_under_a_running_worker_lends_its_keys_to_no_step(resilient, start, code):
    code.deploy(BEFORE)
    code.write(B + A + SLEEP + END)
    result = start(code.run)
    resilient.advance()
    assert (resilient.job().state, code.module.calls) == ("waiting", [])
    code.deploy(B + A + SLEEP + END)
    resilient.drain()
    assert result.get() == ["a", "b"]


def test_a_step_added_before_one_that_then_fails_is_not_taken_for_compensation(resilient, code, across):
    failing = '    step.poll("ready", lambda: calls.count("new") > 1, interval=60, max_attempts=2)\n'
    across(A + failing, A + NEW + failing)
    resilient.letter()
    code.module.calls.append("new")
    DeadLetter.objects.all().replay()
    resilient.drain()
    assert (resilient.job().state, code.module.calls) == ("succeeded", ["a", "new", "new"])
