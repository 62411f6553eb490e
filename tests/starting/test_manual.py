"""The examples in the manual's pages on steps and on starting work."""

from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

from django.contrib.auth.models import Group, User

from tests.manual.pages import ROOT, blocks


def example(page, number):
    names = {"__name__": f"manual_{page}"}
    exec(blocks(ROOT / "docs" / f"{page}.md", "python")[number], names)
    return SimpleNamespace(**names)


def test_an_order_that_never_ships_is_refunded(resilient):
    with mock.patch("requests.post") as post:
        post.return_value.json.return_value = {"shipped": False}
        example("steps", 0).fulfil.delay(7)
        resilient.drain()
    actions = [call.args[0].rpartition("/")[2] for call in post.call_args_list]
    assert actions == ["reserve", "charge", *["track"] * 72, "refund"]
    assert resilient.letter().step == "shipped"


def test_a_team_is_opened(resilient):
    result = example("steps", 1).open_team.delay("crew")
    resilient.drain()
    assert result.get() == Group.objects.get(name="crew").pk


def test_every_way_to_start_sends_its_mail(resilient, mailoutbox):
    shop = example("starting", 0)
    shop.sign_up("ann", "ann@example.com")
    assert shop.send_code(User.objects.get()) == "sent"
    shop.announce("News")
    resilient.advance(timedelta(days=31))
    assert {message.subject for message in mailoutbox} == {
        "Welcome",
        "Your code",
        "News",
        "Your trial ends today",
    }
