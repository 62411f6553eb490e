"""smtplib, where 4xx means try later and 5xx means never: the reverse of HTTP."""

from celery_resilient.classify.attributes import read
from celery_resilient.classify.rules import CONNECTION_FAILED, PERMANENT, TRANSIENT, Family, Match, Rule


def _by_code(code: int) -> Match:
    # smtplib gives -1 for a reply that it could not read.
    return (PERMANENT if code >= 500 else TRANSIENT).with_subject(f"SMTP {code}")


def _recipients(error: BaseException) -> Match:
    """Match when every recipient was refused. It is transient if any of the refusals is."""
    return _by_code(min(code for code, _ in read(error, "recipients").values()))


_RULES: dict[str, Rule] = {
    "SMTPResponseException": lambda error: _by_code(read(error, "smtp_code")),
    "SMTPRecipientsRefused": _recipients,
    "SMTPServerDisconnected": CONNECTION_FAILED,
    "SMTPNotSupportedError": PERMANENT,
}

FAMILIES = (Family("SMTP", ("smtplib",), _RULES),)
