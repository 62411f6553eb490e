"""The ERP: often busy, sometimes slow, and now and then it loses a parcel.

An order's number decides which trouble it meets, so that every kind shows within the first few.
The same server stands in for the merchants who receive the shop's webhooks.
"""

import json
import threading
import time
from collections import Counter
from contextlib import suppress
from difflib import get_close_matches
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

SKUS = ("KETTLE-1", "LAMP-2", "MUG-3", "RUG-4", "TEAPOT-5")
BUSY_EVERY, SLOW_EVERY, LOST_EVERY = 3, 5, 4
_SLOW_SECONDS = 5
_MERCHANT_SECONDS = {"cogs": 0.6}

Answer = tuple[HTTPStatus, dict[str, object]]


class Effect(NamedTuple):
    resource: str
    order: int


class Erp(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down = False
        self.effects: dict[str, Effect] = {}
        """By idempotency key."""
        self.calls: Counter[Effect] = Counter()
        self._lock = threading.Lock()

    def answer(self, method: str, path: str, key: str, body: dict[str, Any]) -> Answer:
        match method, path.strip("/").split("/"):
            case _, ["outage"]:
                self.down = bool(body.get("down", self.down))
                return HTTPStatus.OK, {"down": self.down}
            case "POST", ["merchants", merchant]:
                time.sleep(_MERCHANT_SECONDS.get(merchant, 0))
                return HTTPStatus.OK, {"id": key}
            case _ if self.down:
                return HTTPStatus.SERVICE_UNAVAILABLE, {"error": "The ERP is down."}
            case "POST", ["orders"]:
                return self._take_order(Effect("orders", body["order"]), key, body["sku"])
            case "POST", ["charges" | "shipments" | "refunds" as resource]:
                self._count(Effect(resource, body["order"]))
                return self._create(Effect(resource, body["order"]), key)
            case "GET", ["shipments", shipment]:
                return self._track(int(shipment.rpartition("-")[2]))
        return HTTPStatus.NOT_FOUND, {"error": "There is no such resource."}

    def _take_order(self, effect: Effect, key: str, sku: str) -> Answer:
        if sku.strip().upper() not in SKUS:
            [nearest] = get_close_matches(sku.upper(), SKUS, n=1, cutoff=0)
            error = f"The ERP knows no SKU {sku}. Did you mean {nearest}?"
            return HTTPStatus.UNPROCESSABLE_ENTITY, {"error": error}
        calls = self._count(effect)
        if effect.order % BUSY_EVERY == 0 and calls <= 1 + effect.order % 2:
            return HTTPStatus.SERVICE_UNAVAILABLE, {"error": "The ERP is busy."}
        if effect.order % SLOW_EVERY == 0 and calls == 1:
            time.sleep(_SLOW_SECONDS)  # The order goes through although the caller has given up.
        return self._create(effect, key)

    def _create(self, effect: Effect, key: str) -> Answer:
        self.effects.setdefault(key, effect)
        return HTTPStatus.CREATED, {"id": f"{effect.resource}-{effect.order}"}

    def _track(self, order: int) -> Answer:
        arrived = self._count(Effect("tracking", order)) > 1
        if arrived and order % LOST_EVERY == 0:
            return HTTPStatus.UNPROCESSABLE_ENTITY, {"error": "The carrier has lost the parcel."}
        return HTTPStatus.OK, {"delivered": arrived}

    def _count(self, effect: Effect) -> int:
        with self._lock:
            self.calls[effect] += 1
            return self.calls[effect]


class _Handler(BaseHTTPRequestHandler):
    server: Erp

    def do_GET(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        key = self.headers.get("Idempotency-Key", "")
        status, answer = self.server.answer(self.command, self.path, key, body)
        with suppress(ConnectionError):  # The caller timed out.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status is HTTPStatus.SERVICE_UNAVAILABLE:
                self.send_header("Retry-After", "3")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_PUT = do_GET  # noqa: N815

    def log_message(self, *_args: Any) -> None:
        """The terminal is kept for the links."""
