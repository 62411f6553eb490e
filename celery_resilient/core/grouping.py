"""How a task's jobs are grouped: into tenants by `tenant_of`, and into lines by `ordered_by`."""

from functools import lru_cache
from typing import Any, NamedTuple

from celery_resilient.core.text import digest
from celery_resilient.policy import DEFAULTS, resolve

NO_TENANT = "-"
"""The tenant key of a job whose task has no `tenant_of`. No tenant's limit applies to it."""


class Grouping(NamedTuple):
    id: str
    """Stands for the options, so that a worker can tell which jobs other code has labelled."""
    has_tenants: bool
    is_ordered: bool


def of(task: Any) -> Grouping | None:
    """The task's grouping. None for a task with neither option, and for no task."""
    tenant_of, ordered_by = getattr(type(task), "tenant_of", None), getattr(type(task), "ordered_by", None)
    if tenant_of is None and ordered_by is None:
        return None
    policy = "" if ordered_by is None else task.code_policy.name
    return _grouping(policy, _spelled(tenant_of), _spelled(ordered_by))


def check(cls: Any) -> None:
    """Raise if a task is ordered without a policy of its own, across whose tasks its lines would run."""
    if cls.ordered_by is not None and (not cls.follows_policy or resolve(cls.policy).name == DEFAULTS.name):
        base = "" if cls.follows_policy else "base=ResilientTask and "
        raise ValueError(
            f"`ordered_by` of {cls.__name__} needs a named policy, because the tasks of one policy share "
            f"their lines. Add {base}policy={cls.__name__!r}."
        )


def line_id(policy: str, value: str | None, task_id: str) -> str:
    """The line of an `ordered_by` value. A job whose value is None has a line to itself."""
    return digest(policy, "", task_id) if value is None else digest(policy, value)


def tenant_key(tenant: str | None) -> str:
    """A tenant in a form that no collation can confuse."""
    return NO_TENANT if tenant is None else digest(tenant)


@lru_cache(maxsize=1024)
def _grouping(policy: str, tenant_of: str, ordered_by: str) -> Grouping:
    return Grouping(digest(policy, tenant_of, ordered_by), bool(tenant_of), bool(ordered_by))


def _spelled(selector: object) -> str:
    return "" if selector is None else "a function" if callable(selector) else repr(selector)
