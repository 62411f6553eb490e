"""The shop's client for its ERP. It retries nothing: that is the policy's job."""

from http import HTTPStatus
from typing import Any

import requests
from django.conf import settings


class Refused(Exception):
    """The ERP understood the request, and will never do it."""


def post(resource: str, idempotency_key: str, **fields: object) -> str:
    """Create something once for each key, and return its id."""
    return str(_call("POST", resource, json=fields, headers={"Idempotency-Key": idempotency_key})["id"])


def is_delivered(shipment: str) -> bool:
    return bool(_call("GET", f"shipments/{shipment}")["delivered"])


def is_down() -> bool:
    return bool(_call("GET", "outage")["down"])


def switch(*, down: bool) -> None:
    _call("PUT", "outage", json={"down": down})


def _call(method: str, path: str, **options: Any) -> Any:
    url = f"{settings.ERP_URL}/{path}"  # type: ignore[misc]  # mypy reads the settings of the tests.
    with requests.Session() as session:
        session.trust_env = False  # No proxy can reach our loopback.
        response = session.request(method, url, timeout=30, **options)
    if response.status_code == HTTPStatus.UNPROCESSABLE_ENTITY:
        raise Refused(response.json()["error"])
    response.raise_for_status()
    return response.json()
