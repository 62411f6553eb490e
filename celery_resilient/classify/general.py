"""Rules for the errors of any library, from the conventions that most clients follow."""

import re

from celery_resilient.classify.attributes import message_contains, message_of, read
from celery_resilient.classify.frames import raised_by_library, raising_frame
from celery_resilient.classify.http_response import status_of
from celery_resilient.classify.http_status import by_response, by_status
from celery_resilient.classify.retry_after import wait_attribute
from celery_resilient.classify.rules import (
    CONNECTION_FAILED,
    NEVER_CONNECTED,
    PERMANENT,
    TIMEOUT,
    TRANSIENT,
    Match,
    Rule,
)

_RETRY_FLAGS = ("retryable", "retriable", "is_retryable", "is_retriable")

# Libraries derive such classes from their connection error, though a retry does not help with them.
_NOT_AN_OUTAGE = re.compile(
    r"[Aa]uth|Credential|Permission|Denied|Forbidden|Certificate|Invalid|BadRequest"
    r"|Security|HostKey|Illegal|NotAllowed|NotImplemented|TooLarge|Syntax"
    r"|Config|Unsupported|NotSupported|Incompatible|Permanent|(No[nt]|Un)[Rr]etr[yi]"
)
_SUFFIX = re.compile(r"(Error|Exception)$")
# Each pattern must match the end of the name, less its suffix. The first that matches decides.
_NAME_ENDINGS = tuple(
    (re.compile(f"(?:{pattern})$"), match)
    for pattern, match in (
        (r"(Connect|Pool|Selection)Time[dD]?[oO]ut", NEVER_CONNECTED),
        (r"Time[dD]?[oO]ut", TIMEOUT),
        (r"No(Broker|Host|Node|Server|Connection)s?Available|NoServers", NEVER_CONNECTED),
        (r"Connect(ion)?(Fail(ed|ure)|Closed|Lost|Refused|Reset|Aborted)?", CONNECTION_FAILED),
        (r"Network|Disconnect(ed)?", CONNECTION_FAILED),
        (r"RateLimit(ed|Exceeded|Reached)?|TooManyRequests|Throttl(ed|ing)", TRANSIENT),
        (r"(Service|Server|Temporarily)Unavailable|Server(Busy|Overloaded)|BadGateway", TRANSIENT),
        (r"Transient|Temporary|Retr[yi]able", TRANSIENT),
    )
)
# In a project's own code these endings can as well name a business error.
_LIBRARY_NAME_ENDING = re.compile(r"(?:(?<!Shut)Down|InternalServer|Communication|UnexpectedClose)$")
# Only near the start and before any quotation, where the text is the library's and not its input.
_STATUS_IN_MESSAGE = re.compile(
    r"""[^'"{\n]{0,80}?\b(?:http|status|response code)(?:[ _:]*(?:code|error))*[ :=]*(\d{3})(?!\d)""",
    re.IGNORECASE,
)


def _by_failed_certificate(error: BaseException) -> Match | None:
    failed = _by_class_name(error) and message_contains(error, "certificate_verify_failed")
    return PERMANENT.with_subject("A failed certificate") if failed else None


def _by_http_status(error: BaseException) -> Match | None:
    """Match an HTTP error status. One that is final gives way to a flag or a name that allows a retry."""
    status = status_of(error)
    match = by_response(error) if status is not None and status >= 400 else None
    if match and match.verdict is PERMANENT.verdict:
        return _by_retry_flag(error) or (TRANSIENT if _by_class_name(error) is TRANSIENT else match)
    return match


def _by_class_name(error: BaseException) -> Match | None:
    """Match the name of the error's class, or else that of the nearest base class that says something."""
    for cls in type(error).__mro__:
        if cls.__module__ == "builtins":
            continue
        if _NOT_AN_OUTAGE.search(cls.__name__):
            return None
        name = _SUFFIX.sub("", cls.__name__)
        for ending, match in _NAME_ENDINGS:
            if ending.search(name):
                return match
        if _LIBRARY_NAME_ENDING.search(name) and raised_by_library(error):
            return CONNECTION_FAILED
    return None


def _by_retry_flag(error: BaseException) -> Match | None:
    """Match an error that says it can be retried. `False` is often a mere default, and decides nothing."""
    for name in _RETRY_FLAGS:
        flag = read(error, name)
        if (flag() if callable(flag) else flag) is True:
            return TRANSIENT.with_subject(f"{type(error).__name__} with {name}")
    if wait_attribute(error) is not None:
        return TRANSIENT.with_subject(f"{type(error).__name__} with retry_after")
    return None


def _by_end_of_stream(error: BaseException) -> Match | None:
    """Match a library's `EOFError` that is about a connection. Any other means that a file is too short."""
    if type(error) is not EOFError or not raised_by_library(error):
        return None
    closed = "socket" in read(raising_frame(error), "f_globals") or message_contains(error, "connection")
    return TRANSIENT.with_subject("A closed connection") if closed else None


def _by_status_in_message(error: BaseException) -> Match | None:
    """Match a transient status that a library gives only in its message."""
    if type(error).__module__ == "builtins" or not raised_by_library(error):
        return None
    found = _STATUS_IN_MESSAGE.match(f"{type(error).__name__}: {message_of(error)}")
    match = by_status(int(found[1])) if found else None
    return match if match and match.verdict is TRANSIENT.verdict else None


RULES: tuple[Rule, ...] = (
    _by_http_status,
    _by_failed_certificate,
    _by_class_name,
    _by_retry_flag,
    _by_end_of_stream,
    _by_status_in_message,
)
