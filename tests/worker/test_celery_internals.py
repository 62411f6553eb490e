"""The private names of Celery, Kombu and billiard that we depend on.

When a release drops one, this names it, where a worker would only have gone wrong in some rare path.
"""

import ast
import inspect
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
from celery.utils.imports import symbol_by_name

import celery_resilient
import django_celery_resilient
from django_celery_resilient.models import Job

REQUEST = "celery.worker.request:Request"
PRIVATE = {
    "billiard.pool:Pool": "_cache",
    "celery.app.base:Celery": "__header__",
    "celery.app.trace": "__trace__ _install_stack_protection _stackprotected",
    "celery.backends.redis:RedisBackend": "_chord_zset",
    "celery.concurrency.asynpool": "_write_to",
    "billiard.process": "_is_alive",
    "celery.concurrency.prefork:TaskPool": "_pool",
    REQUEST: """_already_cancelled _already_revoked _announce_cancelled _announce_revoked _apply_result
        _args _argsrepr _eta _expires _kwargs _kwargsrepr _request_dict""",
    "celery.worker.consumer.consumer:Consumer": "_schedule_bucket_request",
    "kombu.utils.limits:TokenBucket": "_tokens",
    "kombu.asynchronous.hub:Hub": "_pop_ready",
    "kombu.connection:Connection": "_default_channel",
    "kombu.message:Message": "_decoded_cache",
    "kombu.messaging:Consumer": "_basic_consume _receive_callback",
    "kombu.transport.redis:Channel": "_brpop_read _brpop_start _in_poll _q_for_pri _queue_cycle",
    "kombu.transport.virtual.base:AbstractChannel": "_put",
    "kombu.transport.virtual.base:QoS": "_delivered",
    "kombu.transport.virtual.base:Transport": "_deliver",
}
ONLY_SET = {"_brpop_sent_at"}
"""Names that some releases read, and that do no harm on the others."""
UNDOCUMENTED = {
    "celery.app.base:pydantic_wrapper": "dump_kwargs",
    "celery.app.trace": """Info TraceInfo build_tracer fast_trace_task handle_error_state retval
        trace_task_ret""",
    "celery.backends.base:Backend": """apply_chord call_errbacks mark_as_done mark_as_retry
        on_chord_part_return""",
    "celery.backends.redis:RedisBackend": ".j .s .t delay",
    "celery.worker.consumer.consumer:Consumer": """call_soon create_task_handler on_decode_error
        on_invalid_task on_unknown_message on_unknown_task perform_pending_operations update_strategies""",
    "celery.worker.control": "revoke revoke_by_stamped_headers terminate",
    "celery.worker.request:create_request_cls": "execute_using_pool on_success",
    "celery.worker.state": "reserved_requests revoked revoked_stamps should_stop should_terminate task_ready",
    "kombu.transport.redis:Channel": """ack_emulation active_queues global_keyprefix handlers priority_steps
        unacked_index_key unacked_key""",
}

WORKER = Path(celery_resilient.__file__).parent / "worker"
SOURCES = {
    path: ast.parse(path.read_text())
    for package in (celery_resilient, django_celery_resilient)
    for path in Path(package.__file__).parent.rglob("*.py")
}


def names_in(tree):
    """Every identifier and string in some code."""
    fields = ("attr", "id", "name", "arg", "value")
    found = (getattr(node, field, None) for node in ast.walk(tree) for field in fields)
    return {name for name in found if isinstance(name, str)}


def names_of(owner):
    found = symbol_by_name(owner) if ":" in owner else __import__(owner, fromlist=["_"])
    return names_in(ast.parse(inspect.getsource(found)))


def is_private(name):
    is_celerys_dunder = name in ("__header__", "__trace__")
    return is_celerys_dunder or (name.isidentifier() and name.startswith("_") and not name.endswith("_"))


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            yield node.attr


def reached_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "patch.object")):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))


def borrowed():
    """Each private name that is neither ours, Python's nor Django's, with the file that does."""
    ours = {name for tree in SOURCES.values() for name in defined_in(tree)}
    ours |= {*dir(namedtuple("Any", ())), *dir(sys), *dir(type(Job)), "_meta", "_state", "_from_testcase"}
    ours |= {"_exit"}  # Of `os`.
    inherited = names_of(REQUEST)
    for path, tree in SOURCES.items():
        yield from ((name, path) for name in reached_in(tree) if is_private(name) and name not in ours)
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and "Request" in map(ast.unparse, node.bases):
                yield from ((name, path) for name in names_in(node) & inherited if is_private(name))


@pytest.mark.parametrize(
    ("owner", "names"), [*PRIVATE.items(), *UNDOCUMENTED.items()], ids=[*PRIVATE, *UNDOCUMENTED]
)
def test_celery_still_has_the_names_that_we_use(owner, names):
    gone = sorted(set(names.split()) - names_of(owner))
    assert not gone, f"{owner} no longer has {gone}. Search celery_resilient/ for what depends on them."


def test_every_private_name_that_we_use_is_listed_above():
    listed = {name for names in PRIVATE.values() for name in names.split()} | ONLY_SET
    assert {(name, path.name) for name, path in borrowed() if name not in listed} == set()


def test_the_worker_loads_without_any_brokers_or_backends_client():
    missing = "redis", "django_celery_results", "gevent"
    code = f"import sys; sys.modules |= dict.fromkeys({missing}); import celery_resilient.worker.reception"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_private_names_are_used_only_in_the_worker_package():
    assert {(name, str(path)) for name, path in borrowed() if WORKER not in path.parents} == set()
