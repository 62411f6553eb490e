"""Classify an error by trying each stage in order, from the task's own rules to the built-in ones."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from celery_resilient.classify import builtin, groups
from celery_resilient.classify.chain import unwrap
from celery_resilient.classify.class_names import nearest
from celery_resilient.classify.finding import Finding, Verdict, make_finding
from celery_resilient.classify.retry_after import retry_after
from celery_resilient.errors import PermanentError, TransientError

logger = logging.getLogger("celery_resilient")

UserRule = Callable[[BaseException], Verdict | None]
_R = TypeVar("_R", bound=UserRule)

_project_rules: list[UserRule] = []


class _Options(NamedTuple):
    now: float
    retry_on: Sequence[str]
    fail_on: Sequence[str]
    task_rule: UserRule | None


def register_rule(rule: _R) -> _R:
    """Add a rule for all tasks, tried after those registered before it. Works as a decorator.

    The rule takes the error and returns a `Verdict`, or `None` to leave it to the next rule.
    """
    if not callable(rule):
        raise TypeError(f"a rule must be a function of the error, not {rule!r}")
    if rule not in _project_rules:
        _project_rules.append(rule)
    return rule


def classify(
    error: BaseException,
    *,
    now: float,
    retry_on: Sequence[str] = (),
    fail_on: Sequence[str] = (),
    task_rule: UserRule | None = None,
) -> Finding:
    """Classify an error. `now` is in epoch seconds; `retry_on` and `fail_on` are dotted class names.

    It never raises: a failure here would hide the task's own error.
    """
    try:
        return _classify(error, _Options(now, retry_on, fail_on, task_rule), open_groups=True)
    except Exception as failure:
        logger.error("Reading a %s raised %s", type(error).__name__, type(failure).__name__)
        return _unknown(error)


def _classify(error: BaseException, options: _Options, *, open_groups: bool) -> Finding:
    chain = unwrap(error)
    finding = (
        _declared(error)
        or _listed_in_policy(error, options)
        or _apply_user_rule(options.task_rule, error, "the task's classify")
        or _apply_project_rules(error)
        or builtin.apply_library_rules(chain)
        or builtin.apply_general_rules(chain)
    )
    if finding is None:
        # A member's cause may be its own group, so groups are opened only once.
        if open_groups and (members := groups.members(chain)):
            return groups.combine([_classify(member, options, open_groups=False) for member in members])
        return _unknown(error)
    wait = None if finding.verdict is Verdict.PERMANENT else retry_after(chain, options.now)
    return finding if wait is None else Finding(finding.verdict, finding.why, wait)


def _declared(error: BaseException) -> Finding | None:
    if not issubclass(type(error), TransientError | PermanentError):
        return None
    verdict = Verdict.PERMANENT if isinstance(error, PermanentError) else Verdict.TRANSIENT
    return make_finding(type(error).__name__, verdict, "raised by the task")


def _listed_in_policy(error: BaseException, options: _Options) -> Finding | None:
    cls = type(error)
    fail = nearest(cls, options.fail_on) if options.fail_on else None
    retry = nearest(cls, options.retry_on) if options.retry_on else None
    if fail and (not retry or fail[0] <= retry[0]):
        return make_finding(cls.__name__, Verdict.PERMANENT, f"the policy's fail_on lists {fail[1]}")
    if retry:
        return make_finding(cls.__name__, Verdict.TRANSIENT, f"the policy's retry_on lists {retry[1]}")
    return None


def _apply_project_rules(error: BaseException) -> Finding | None:
    for rule in _project_rules:
        name = getattr(rule, "__name__", type(rule).__name__)
        if finding := _apply_user_rule(rule, error, f"the project's rule {name}"):
            return finding
    return None


def _apply_user_rule(rule: UserRule | None, error: BaseException, label: str) -> Finding | None:
    name = type(error).__name__
    try:
        verdict: object = None if rule is None else rule(error)
    except Exception as failure:
        raised = type(failure).__name__
        # No exc_info: it would print the messages of both errors, unmasked.
        logger.error("Skipped %s: it raised %s for %s%s", label, raised, name, _location(failure))
        return None
    if isinstance(verdict, Verdict):
        return make_finding(name, verdict, label)
    if verdict is not None:
        logger.error("Skipped %s: it returned a %s, not a Verdict or None", label, type(verdict).__name__)
    return None


def _location(failure: Exception) -> str:
    frame = failure.__traceback__.tb_next if failure.__traceback__ else None
    return f" at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""


def _unknown(error: BaseException) -> Finding:
    return Finding(None, f"{type(error).__name__} is not known to any rule")
