import copy
import json
import time
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from urllib.parse import quote, quote_plus

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_resilient.masking import MASK, looks_secret, mask_arguments, mask_text

SECRET = "Zq7hunter2Xy9Lm4Kp8Rw"


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "newPassword1",
        "token",
        "api_key",
        "apiKey",
        "APIKEY",
        "X-Api-Key",
        "client_secret",
        "Authorization",
        "Set-Cookie",
        "private_key",
        "card_number",
        "cvv",
        "SENTRY_DSN",
        "csrfmiddlewaretoken",
        "sessionid",
        "auth",
        "db_pass",
    ],
)
def test_names_that_hold_secrets_are_recognised(name):
    assert looks_secret(name)


@pytest.mark.parametrize(
    "name", ["idempotency_key", "key", "max_tokens", "author", "token_count", "secretary", "passenger", ""]
)
def test_ordinary_names_are_left_alone(name):
    assert not looks_secret(name)


@pytest.mark.parametrize(
    "template",
    [
        "could not reach postgres://app:§@db:5432/shop today",
        "redis://:§@cache/0",
        "amqp://app:a/b#§@broker",
        "https://§@git.example.com/repo",
        "with url: /v1/orders?page=2&access_token=§&sort=id",
        "https://maps.example.com/?key=§",
        "https://bucket.example.com/f?X-Amz-Signature=§",
        "https://example.com/?next=%2Fa%3Ftoken%3D§",
        "https://hooks.example.com/services/T01/B02/§",
        "https://example.com/api/webhooks/123/§",
        "with url: /bot123:§/send",
        "sent Bearer §",
        "sent Basic §==",
        "Authorization: Token §\nHost: a",
        "Cookie: a=1; b=§",
        "host=db password=§ port=1",
        "login(password='§ and §', user='a')",
        "{'token': 'it\\'s §'}",
        '{"cvv":123,"password":"a §"}',
        '"{\\"secret\\": \\"a §\\"}"',
        "{'credentials': {'a': ['x)', '§']}}",
        "run --password § --fast",
        "bad key sk_live_§",
        "ghp_§",
        "eyJhbGciOiJIUzI1NiJ9.e30.§",
        "-----BEGIN RSA PRIVATE KEY-----\n§\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_in_text_is_masked(template):
    masked = mask_text(template.replace("§", SECRET))
    assert "hunter2" not in masked
    assert MASK in masked


def test_the_text_around_a_credential_is_kept():
    text = "401 for https://a:b@example.com/x?token=abc&page=2 with {'password': 'p w', 'n': 1}"
    assert mask_text(text) == (
        f"401 for https://{MASK}@example.com/x?token={MASK}&page=2 with {{'password': '{MASK}', 'n': 1}}"
    )


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com:8443/users/a@example.com?page=2",
        "idempotency_key=abc max_tokens=5 key=7",
        "Basic authentication needs a bearer token",
        'File "/app/webhooks/stripe_handlers_v2.py", line 3',
        "TokenError: expired",
    ],
)
def test_harmless_text_is_untouched(text):
    assert mask_text(text) == text


def test_short_secrets_do_not_shred_the_text():
    assert mask_text("a card 123 of order 81234", ["", "a", "or", "123"]) == f"a card {MASK} of order 81234"


@given(st.text(min_size=6), st.sampled_from([str, repr, json.dumps, quote, quote_plus]))
def test_a_known_secret_is_masked_however_it_is_escaped(tail, escape):
    assert "hunter2" not in mask_text(f"rejected {escape('hunter2' + tail)}.", ["hunter2" + tail])


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "://",
        "://a:",
        "token=",
        "token='",
        "token=[",
        "token=\\'",
        "eyJ",
        "eyJ-",
        "hook",
        "hook/",
        "\\",
        "--a",
    ],
)
def test_hostile_text_takes_linear_time(unit):
    started = time.process_time()
    mask_text(unit * (200_000 // len(unit)), ["aaa"])
    assert time.process_time() - started < 3


def test_plain_arguments_come_back_as_the_same_objects():
    args, kwargs = [1, "a b", {"ids": [1, 2]}], {"url": "https://example.com/", "n": None}
    masked = mask_arguments(args, kwargs, ["a", "b", "c"], ())
    assert masked.args is args
    assert masked.kwargs is kwargs
    assert masked.secrets == ()


def test_sensitive_and_secret_looking_parameters_are_masked_wherever_they_are():
    kwargs = {"body": {"iban": "DE02"}, "headers": [["Cookie", "c=1"]], "note": "mine is hunter2"}
    masked = mask_arguments((1, "hunter2", 111, 222), kwargs, ["id", "password", "*rest"], {"rest", "iban"})
    assert masked.args == (1, MASK, MASK, MASK)
    assert masked.kwargs == {"body": {"iban": MASK}, "headers": [["Cookie", MASK]], "note": f"mine is {MASK}"}
    assert set(masked.secrets) == {"hunter2", "111", "222", "DE02", "c=1"}


@dataclass(slots=True)
class Login:
    password: str


class Account(pydantic.BaseModel):
    password: str


@pytest.mark.parametrize(
    "value",
    [
        Login(SECRET),
        Account(password=SECRET),
        namedtuple("Pair", "user password")("a", SECRET),
        OrderedDict(password=SECRET),
        {"dsn": f"postgres://app:{SECRET}@db"},
        {"Authorization": f"Bearer {SECRET}"},
        {f"https://app:{SECRET}@example.com": 1},
    ],
)
def test_a_secret_inside_a_value_is_hidden_and_remembered(value):
    masked = mask_arguments((value,), {}, ["value"], ())
    assert SECRET not in repr(masked.args)
    assert SECRET in masked.secrets


def test_what_is_past_the_bounds_is_elided():
    loop = []
    loop += [loop] * 100
    cut_in_two = "x " * 490 + f"https://app:{SECRET * 99}@example.com"
    args = (cut_in_two, SECRET.encode(), dict.fromkeys(range(10**5)), loop, "y" * 10**6, "last-secret")
    masked = mask_arguments(args, {}, [*"abcde", "token"], ())
    assert len(repr(masked.args)) < 20_000
    assert SECRET[:4] not in repr(masked.args)
    assert "last-secret" in masked.secrets


@given(
    st.recursive(
        st.just({"password": SECRET}) | st.just(f"https://a:{SECRET}@h") | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=20,
    )
)
def test_no_nesting_shows_a_secret_or_changes_the_original(value):
    original = copy.deepcopy(value)
    assert SECRET not in repr(mask_arguments((value,), {"more": value}, ["value"], ())[:2])
    assert value == original
