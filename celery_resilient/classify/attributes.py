"""Read an error's attributes and message, any of which may be missing or may raise."""

from typing import Any, TypeGuard, TypeVar

_T = TypeVar("_T")


def is_a(value: object, cls: type[_T]) -> TypeGuard[_T]:
    """Like `isinstance`, but without reading `__class__`, which can raise or evaluate a lazy object."""
    return issubclass(type(value), cls)


def read(value: object, *path: str | int) -> Any:
    """Follow attributes, dict keys and indexes, giving `None` as soon as one cannot be read."""
    current: Any = value
    try:
        for step in path:
            if current is None:
                break
            if isinstance(step, int):
                current = current[step]
            else:
                current = current.get(step) if is_a(current, dict) else getattr(current, step, None)
    except Exception:
        return None
    return current


def message_of(error: BaseException) -> str:
    """Return the start of the error's message, or an empty string if it cannot be read."""
    try:
        return str(error)[:2000]
    except Exception:
        return ""


def message_contains(error: BaseException, *phrases: str) -> bool:
    """Return whether the message has one of the lower-case phrases. It is for errors that carry no code."""
    message = message_of(error).lower()
    return any(phrase in message for phrase in phrases)
