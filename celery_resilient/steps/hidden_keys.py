"""The stored form of a step's explicit key, which the body may have made from a secret.

No matching finds a secret that was cut or changed on its way into a key. So in a job that has secrets, only
what is written in the code is shown of a key, and the rest is a digest.
"""

from collections.abc import Iterator

from celery_resilient.core.text import hidden, label
from celery_resilient.execution.context import JobContext
from celery_resilient.steps.sites import Caller

_LONGEST_START = 60


def stored_form(context: JobContext, key: str, scope: str | None, caller: Caller) -> str:
    """The key with its scope, as the job has saved it or is to save it."""
    within = f"{scope}/" if scope else ""
    whole = label(within + key)
    if whole in context.checkpoints:
        return whole
    if context.job.resumed and (saved := _saved_as_hidden(context, within, key)):
        return saved
    if key in caller.code.co_consts or not context.secrets.exist:
        return whole
    start = max((text for text in _written(caller) if key.startswith(text)), key=len, default="")
    return whole if start == key else label(within + start[:_LONGEST_START] + hidden(key))


def _saved_as_hidden(context: JobContext, within: str, key: str) -> str | None:
    """The hidden form under which the job has saved this key, if any.

    A deploy may have changed how much of the key is written in the code.
    """
    ending = hidden(key)
    forms = (within + key[:length] + ending for length in range(min(len(key), _LONGEST_START) + 1))
    return next((form for form in forms if form in context.checkpoints), None)


def _written(caller: Caller) -> Iterator[str]:
    """The strings in the calling function, and in the module's constants that it names."""
    constants = (caller.namespace.get(name) for name in caller.code.co_names if name.isupper())
    return (each for each in (*caller.code.co_consts, *constants) if isinstance(each, str))
