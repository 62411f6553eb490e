"""The app's settings, read when they are used. A bad value raises a `ValueError` that names the setting."""

import re
from collections.abc import Callable
from datetime import timedelta
from urllib.parse import urlsplit

from django.conf import settings

from celery_resilient.core.durations import seconds

PREFIX = "CELERY_RESILIENT_"

KEEP_CLOSED = timedelta(days=30).total_seconds()
"""How long closed letters and cancelled jobs stay."""
KEEP_AUDIT = timedelta(days=365).total_seconds()
"""How long the record of what people did stays."""

_SHORTEST_LEASE = 1
_FERNET_KEY = re.compile(r"[A-Za-z0-9_+/-]{43}=")
_URL_SAFE = str.maketrans("+/", "-_")


def lease() -> float:
    """Seconds without a heartbeat after which a worker counts as dead."""
    length = seconds(getattr(settings, f"{PREFIX}LEASE", 20), f"{PREFIX}LEASE")
    if length < _SHORTEST_LEASE:
        raise ValueError(f"{PREFIX}LEASE must be at least {_SHORTEST_LEASE} second, not {length:g}")
    return length


def mail() -> bool:
    """Whether `ADMINS` hear of new kinds of dead letter and of breakers that open."""
    wanted = getattr(settings, f"{PREFIX}MAIL", True)
    if not isinstance(wanted, bool):
        raise ValueError(f"{PREFIX}MAIL must be True or False, not {wanted!r}")
    return wanted


def site_url() -> str:
    """The scheme and host of the admin, for links in mails."""
    return _url("SITE_URL")


def flower_url() -> str:
    return _url("FLOWER_URL")


def metrics_token() -> str:
    """The bearer token that opens the metrics view. Without one it is closed."""
    return _text("METRICS_TOKEN")


def encryption_keys() -> list[str]:
    """Fernet keys, the one that encrypts first: a list, or one text with commas or spaces between them."""
    name = f"{PREFIX}ENCRYPTION_KEYS"
    given = getattr(settings, name, None) or ()
    entries = given if isinstance(given, list | tuple) else [given]
    keys = []
    for entry in entries:
        text = entry.decode("latin-1") if isinstance(entry, bytes) else entry
        found = text.replace(",", " ").split() if isinstance(text, str) else []
        # An unset environment variable in the list must not switch encryption off, or change its key.
        if not found or not all(map(_FERNET_KEY.fullmatch, found)):
            raise ValueError(
                f"{name} has an entry that is not a key of 44 characters. "
                "Make one with cryptography.fernet.Fernet.generate_key()"
            )
        keys += found
    return [key.translate(_URL_SAFE) for key in keys]


SETTINGS: dict[str, Callable[[], object]] = {
    PREFIX + read.__name__.upper(): read
    for read in (lease, mail, site_url, flower_url, metrics_token, encryption_keys)
}


def _text(name: str) -> str:
    value = getattr(settings, PREFIX + name, None) or ""
    if not isinstance(value, str):
        raise ValueError(f"{PREFIX}{name} must be text, not {type(value).__name__}")
    return value.strip()


def _url(name: str) -> str:
    url = _text(name)
    if url and not url.startswith("/") and urlsplit(url).scheme not in ("http", "https"):
        raise ValueError(f"{PREFIX}{name} must start with https:// or http://")
    return url.rstrip("/")
