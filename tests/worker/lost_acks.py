"""A worker that includes this module never gets an ack through to SQS."""

from kombu.transport import SQS, virtual

from tests.project.journal import note


def _lose(channel, delivery_tag, multiple=False):
    note("lost ack")
    virtual.Channel.basic_ack(channel, delivery_tag)


SQS.Channel.basic_ack = _lose
