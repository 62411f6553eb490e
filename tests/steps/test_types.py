"""What a user's type checker makes of steps."""

import subprocess
import sys
from pathlib import Path

import pytest

USER = """
from datetime import timedelta
from typing import assert_type

from celery_resilient import step

async def fetch() -> list[str]:
    return []

def body() -> None:
    assert_type(step.run(lambda: 1), int)
    assert_type(step.run("key", lambda: "a", policy="erp", atomic=True), str)
    assert_type(step.run(fetch), list[str])
    assert_type(step.run("key", lambda: fetch()), list[str])
    assert_type(step.poll("key", fetch, interval=timedelta(hours=1)), list[str])
    step.delay("key", 5)
    step.run("key", 1)  # type: ignore[call-overload]
    step.delay("soon")  # type: ignore[call-overload]

async def async_body() -> None:
    assert_type(await step.arun(fetch), list[str])
    assert_type(await step.arun("key", lambda: 1.5), float)
    assert_type(await step.apoll(lambda: b"a"), bytes)
    await step.adelay(timedelta(days=1))
"""


def test_mypy_knows_what_a_step_returns(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER)
    # Other packages' types have no bearing on ours, and reading them takes most of the time.
    options = ["--strict", "--no-site-packages", "--follow-imports=silent", "--config-file="]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}", tmp_path / "user.py"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert checked.returncode == 0, checked.stdout
