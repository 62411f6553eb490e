"""Only `ledger.transitions` writes a job's state, with the statements that `ledger.updates` builds for it."""

import ast
import re
from pathlib import Path

import pytest

import celery_resilient
import django_celery_resilient

_WRITES = {"update", "create", "get_or_create", "update_or_create", "bulk_update", "bulk_create", "Job"}
_SETS_STATE = re.compile(
    r"""\bSET\b(?:(?!WHERE).)*["`]state["`]\s*=|INSERT INTO\W+resilient_job\b""", re.DOTALL
)
_INSERTS = {"insert_missing", "Row"}


@pytest.fixture(autouse=True)
def time():
    """These tests need no database."""


def writes_in(source):
    """The lines that write a column named `state`, other than to a state of another model."""
    return [node.lineno for node in ast.walk(ast.parse(source)) if _is_a_write(node)]


def _is_a_write(node):
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _WRITES | _INSERTS:
            if name in _INSERTS:
                return bool(node.args) and ast.unparse(node.args[0]) == "Job"
            given = [each.value for each in node.keywords if each.arg == "state"]
            arguments = [*node.args, *(each.value for each in node.keywords)]
            named = any(getattr(each, "value", None) == "state" for one in arguments for each in _keys(one))
            return named or any(".State." not in ast.unparse(each) for each in given)
        case ast.Call(func=ast.Attribute(value=ast.Name(id="updates"))):
            return True
        case ast.Attribute(attr="state", ctx=ast.Store(), value=owner):
            return "job" in ast.unparse(owner).lower() or ast.unparse(owner) == "row"
        case ast.Constant(value=str()) | ast.JoinedStr():
            return bool(_SETS_STATE.search(ast.unparse(node)))
    return False


def _keys(node):
    return getattr(node, "keys", None) or getattr(node, "elts", ())


@pytest.mark.parametrize(
    "source",
    [
        "jobs.update(state=State.DEAD)",
        "jobs.update(**{'state': 'dead'})",
        "Job.objects.create(state='queued')",
        "Job.objects.bulk_update(jobs, ['state'])",
        "job.state = 'dead'",
        "db.insert_missing(Job, rows)",
        "updates.of_queryset('hold', State.HELD, jobs)",
        """db.execute(f'UPDATE "resilient_job" SET "due_at" = {when}, "state" = %s WHERE "id" = %s')""",
    ],
)
def test_each_way_to_write_the_state_is_found(source):
    assert writes_in(source)


def test_no_other_module_writes_a_jobs_state():
    roots = [Path(package.__file__).parent for package in (celery_resilient, django_celery_resilient)]
    writers = {
        path.relative_to(root).as_posix()
        for root in roots
        for path in root.rglob("*.py")
        if "migrations" not in path.parts and writes_in(path.read_text())
    }
    assert writers == {"ledger/transitions.py", "ledger/updates.py"}
