"""The private names of Celery, Kombu, billiard and psycopg that we depend on.

When a release drops one, this names it, where a worker would only have gone wrong in some rare path.
"""

import ast
import inspect
import subprocess
import sys
import textwrap
from collections import namedtuple
from pathlib import Path

import pytest
from celery.utils.imports import symbol_by_name

import celery_resilient
import django_celery_resilient

REQUEST = "celery.worker.request:Request"
PRIVATE = {
    "billiard.pool:ApplyResult": "_job _time_accepted _write_to",
    "billiard.pool:Pool": "_cache _processes _result_handler",
    "celery.app.base:Celery": "__header__",
    "celery.app.trace": "__trace__ _install_stack_protection _stackprotected",
    "celery.backends.redis:RedisBackend": "_chord_zset",
    "celery.canvas": "_apply_tasks _chain _chord",
    "celery.concurrency.asynpool:AsynPool": """_active_writes _all_inqueues _busy_workers _fileno_to_inq
        _payload""",
    "celery.concurrency.prefork:TaskPool": "_pool",
    "celery.utils.functional": "_regen",
    REQUEST: """_already_cancelled _announce_cancelled _announce_revoked _apply_result _argsrepr _eta
        _kwargsrepr _request_dict""",
    "billiard.queues:_SimpleQueue": "_reader",
    "kombu.asynchronous.semaphore:LaxBoundedSemaphore": "_waiting",
    "kombu.connection:Connection": "_default_channel",
    "kombu.messaging:Consumer": "_basic_consume _receive_callback",
    "kombu.transport.redis:Channel": "_brpop_read _brpop_start _in_poll _q_for_pri _queue_cycle",
    "kombu.transport.virtual.base:AbstractChannel": "_put",
    "kombu.transport.virtual.base:QoS": "_delivered",
    "kombu.transport.virtual.base:Transport": "_deliver",
}
ONLY_SET = {"_brpop_sent_at"}
"""Names that some releases read, and that do no harm on the others."""
UNDOCUMENTED = {
    "billiard.pool:ResultHandler": "state_handlers",
    "celery.app.autoretry:add_autoretry_behaviour": "autoretry_for",
    "celery.app.base:pydantic_wrapper": "dump_kwargs",
    "celery.app.task:Task": "override_max_retries",
    "celery.app.trace": "TraceInfo build_tracer fast_trace_task handle_error_state retval trace_task_ret",
    "celery.backends.base:Backend": """apply_chord chord_error_from_stack mark_as_done mark_as_retry
        on_chord_part_return""",
    "celery.backends.base:BaseKeyValueStoreBackend": "implements_incr",
    "celery.concurrency.asynpool:AsynPool": "consolidate_callback outbound_buffer",
    "celery.worker.consumer.consumer:Consumer": """call_soon create_task_handler on_close on_decode_error
        on_invalid_task on_task_message on_task_request on_unknown_task task_buckets""",
    "celery.worker.control": "revoke revoke_by_stamped_headers terminate",
    "celery.worker.request:create_request_cls": "execute_using_pool on_success",
    "celery.worker.state": """all_total_count reserved_requests revoked revoked_stamps should_stop
        should_terminate task_ready""",
    "kombu.asynchronous.hub:Hub": "add consolidate readers remove_writer writers",
    "kombu.transport.redis:Channel": """ack_emulation active_queues global_keyprefix handlers priority_steps
        unacked_index_key unacked_key""",
    "kombu.utils.limits:TokenBucket": "contents expected_time fill_rate",
    "psycopg.errors": "error_from_result",
    "psycopg.generators": "execute",
}
PYTHONS_AND_DJANGOS = {
    *dir(namedtuple("Any", ())),
    *(
        "_exit",
        "_getframe",
        "_current_frames",
        "_meta",
        "_state",
        "_from_testcase",
        "_connector",
        "_default_manager",
        "_base_manager",
        "_registry",
    ),
}

PATCHES = Path(celery_resilient.__file__).parent / "celery"
SOURCES = {
    path: ast.parse(path.read_text())
    for package in (celery_resilient, django_celery_resilient)
    for path in Path(package.__file__).parent.rglob("*.py")
    if "migrations" not in path.parts
}


def defined_in(tree):
    """The functions, variables and attributes that some code sets.

    Reading or mentioning one does not count.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr
        elif isinstance(node, ast.Dict):  # A class that is made with `type()`.
            yield from (key.value for key in node.keys if isinstance(key, ast.Constant))


def defined_by(owner):
    found = symbol_by_name(owner) if ":" in owner else __import__(owner, fromlist=["_"])
    return set(defined_in(ast.parse(textwrap.dedent(inspect.getsource(found)))))


def is_private(name):
    is_celerys_dunder = name in ("__header__", "__trace__")
    return is_celerys_dunder or (name.isidentifier() and name.startswith("_") and not name.endswith("_"))


def borrowed_by(tree):
    """The private names that some code reaches on other objects, or inherits from Celery's `Request`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
            yield from (node.module or "").split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "patch.object")):
            yield from (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))
        elif isinstance(node, ast.ClassDef) and "Request" in map(ast.unparse, node.bases):
            used = {getattr(each, "attr", None) or getattr(each, "name", None) for each in ast.walk(node)}
            yield from used & defined_by(REQUEST)


def borrowed():
    listed = {name for names in PRIVATE.values() for name in names.split()}
    for path, tree in SOURCES.items():
        own = set(defined_in(tree)) - listed if PATCHES not in path.parents else set()
        names = set(filter(is_private, borrowed_by(tree))) - PYTHONS_AND_DJANGOS - own
        yield from ((name, path) for name in names)


@pytest.mark.parametrize(
    ("owner", "names"), [*PRIVATE.items(), *UNDOCUMENTED.items()], ids=[*PRIVATE, *UNDOCUMENTED]
)
def test_the_library_still_defines_the_names_that_we_use(owner, names):
    gone = sorted(set(names.split()) - defined_by(owner))
    assert not gone, f"{owner} no longer has {gone}. Search the source for what depends on them."


def test_a_name_that_is_only_read_or_mentioned_is_not_taken_for_defined():
    code = 'def kept(self):\n    """_in_a_docstring"""\n    self._set = self._read, "_quoted"'
    assert set(defined_in(ast.parse(code))) == {"kept", "_set"}


def test_every_private_name_that_we_use_is_listed_above():
    listed = {name for names in PRIVATE.values() for name in names.split()} | ONLY_SET
    assert {(name, path.name) for name, path in borrowed() if name not in listed} == set()


def test_private_names_are_used_only_in_the_celery_package():
    assert {(name, path.name) for name, path in borrowed() if PATCHES not in path.parents} == set()


def test_psycopg_is_imported_by_one_module():
    def imports_psycopg(tree):
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
        return any("psycopg" in ast.unparse(node).split()[1].split(".") for node in imports)

    assert [path.name for path, tree in SOURCES.items() if imports_psycopg(tree)] == ["psycopg_internals.py"]


def test_the_worker_loads_without_any_brokers_or_backends_client():
    missing = "redis", "django_celery_results", "gevent"
    code = f"import sys; sys.modules |= dict.fromkeys({missing}); import celery_resilient.celery.bootsteps"
    subprocess.run([sys.executable, "-c", code], check=True)
