"""The manual's diagram of a job's life, against the table of transitions."""

import re

from celery_resilient.core.states import TRANSITIONS, State
from tests.manual.pages import ROOT

PAGE = (ROOT / "docs" / "lifecycle.md").read_text()
ARROWS = re.findall(r"^ +(\S+) --> (\w+): (\w+)$", PAGE, re.MULTILINE)


def test_every_arrow_is_a_transition():
    table = {(source, each.target, each.name) for each in TRANSITIONS for source in each.sources or ["[*]"]}
    assert set(ARROWS) - table == set()


def test_every_state_is_drawn_and_explained():
    assert {target for _, target, _ in ARROWS} == set(State)
    assert set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE)) == set(State)
