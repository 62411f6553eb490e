"""Find the errors that an error wraps."""

from celery_resilient.classify.attributes import is_a, message_of, read
from celery_resilient.classify.frames import catching_frame, is_library, package_of, raising_frame

_MAX_CHAIN = 16
# Code raises these on purpose. Other builtins, such as KeyError, usually come from a bug.
_GENERIC_BUILTINS = (Exception, RuntimeError, OSError)
# A shorter message could appear in another by chance.
_MIN_QUOTE = 8


def unwrap(error: BaseException) -> list[BaseException]:
    """Return the error and those inside it, outermost first, each once."""
    chain: dict[int, BaseException] = {}
    pending = [error]
    while pending and len(chain) < _MAX_CHAIN:
        link = pending.pop()
        if id(link) not in chain:
            chain[id(link)] = link
            pending += [inner for inner in reversed(_wrapped(link)) if is_a(inner, BaseException)]
    return list(chain.values())


def _wrapped(error: BaseException) -> list[object]:
    inner = [read(error, name) for name in ("__cause__", "orig", "reason", "cause")]
    if type(error).__module__ != "builtins" or type(error) in _GENERIC_BUILTINS:
        inner += [read(error, "args", 0), read(error, "args", 1), *(read(error, "__dict__") or {}).values()]
        if _wraps_its_context(error):
            inner.append(error.__context__)
    return inner


def _wraps_its_context(error: BaseException) -> bool:
    """Return whether the error was raised, without `from`, to replace the one being handled.

    Python sets `__context__` on every error raised in an `except` block, a bug's included. So one
    package must have caught the first error and raised the second. That package must also be a
    library that raises its own class, or else quote the first error's message.
    """
    context = read(error, "__context__")
    catcher, raiser = catching_frame(context), raising_frame(error)
    if catcher is None or raiser is None or package_of(catcher) != package_of(raiser):
        return False
    if is_library(catcher) and type(error).__module__.partition(".")[0] in (package_of(catcher), "builtins"):
        return True
    if error.__suppress_context__:
        return False
    quote, message = message_of(context), message_of(error)
    return (len(quote) >= _MIN_QUOTE and quote in message) or repr(context) in message
