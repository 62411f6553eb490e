"""ftplib, which raises `error_temp` for a 4xx reply and `error_perm` for a 5xx reply."""

from celery_resilient.classify.rules import PERMANENT, TRANSIENT, Family, Rule

_RULES: dict[str, Rule] = {
    "error_temp": TRANSIENT.with_subject("An FTP 4xx reply"),
    "error_perm": PERMANENT.with_subject("An FTP 5xx reply"),
}

FAMILIES = (Family("FTP", ("ftplib",), _RULES),)
