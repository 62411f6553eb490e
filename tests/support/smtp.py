"""A real mail server on a free loopback port."""

from email import message_from_bytes, policy
from typing import NamedTuple

from aiosmtpd.controller import Controller

from tests.support.servers.base import free_port


class Mail(NamedTuple):
    to: list
    subject: str
    body: str


class MailServer:
    def __init__(self):
        self.received, self.refusing = [], False
        self._controller = Controller(self, hostname="127.0.0.1", port=free_port())
        self.settings = {
            "EMAIL_BACKEND": "django.core.mail.backends.smtp.EmailBackend",
            "EMAIL_HOST": "127.0.0.1",
            "EMAIL_PORT": self._controller.port,
        }

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *exc_info):
        self._controller.stop()

    async def handle_DATA(self, _server, _session, envelope):  # noqa: N802 (aiosmtpd looks for this name)
        if self.refusing:
            return "451 Try again later"
        mail = message_from_bytes(envelope.content, policy=policy.default)
        self.received.append(Mail(envelope.rcpt_tos, str(mail["Subject"]), mail.get_content()))
        return "250 OK"
