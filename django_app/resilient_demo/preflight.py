"""Finding out early, and in plain words, that a broker or a database cannot be used."""

import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import dj_database_url
import django
from django.db import Error, connection
from kombu import Connection

from celery_resilient.masking import mask_text
from resilient_demo.services import DemoError

_DATABASE_DRIVERS = {
    "django.db.backends.postgresql": (("psycopg", "psycopg2"), "'psycopg[binary]'"),
    "django.db.backends.mysql": (("MySQLdb",), "mysqlclient"),
    "django.db.backends.sqlite3": (("sqlite3",), "pysqlite3"),
}


def check_broker(url: str) -> None:
    scheme = url.partition("://")[0].lower()
    if scheme not in ("redis", "rediss", "amqp", "amqps", "pyamqp"):
        raise DemoError("--broker takes a URL such as redis://127.0.0.1:6379/0 or amqp://127.0.0.1:5672.")
    if scheme.startswith("redis"):
        _require("--broker", ("redis",), "'celery[redis]'")
    try:
        with Connection(url, connect_timeout=5) as broker:
            broker.ensure_connection(max_retries=0)
    except Exception as error:
        raise DemoError(f"--broker cannot be reached: {mask_text(str(error))}") from None


def checked_database_url(url: str) -> str:
    try:
        database = dj_database_url.parse(url)
        modules, package = _DATABASE_DRIVERS[database["ENGINE"]]
    except (ValueError, KeyError):
        raise DemoError(
            "--database takes a postgres://, mysql:// or sqlite:// URL, such as postgres://me@127.0.0.1/shop."
        ) from None
    if database["NAME"] in ("", ":memory:"):
        raise DemoError("--database must end in the name of a database, or of a file for SQLite.")
    _require("--database", modules, package)
    # The worker runs in another folder, where a relative path would name another file.
    return f"sqlite:///{quote(str(Path(database['NAME']).resolve()))}" if "sqlite3" in modules else url


def start_django() -> None:
    django.setup()
    try:
        connection.ensure_connection()
    except Error as error:
        raise DemoError(f"--database cannot be reached: {mask_text(str(error))}") from None


def _require(option: str, modules: tuple[str, ...], package: str) -> None:
    if not any(map(find_spec, modules)):
        raise DemoError(f"{option} needs a driver. Get it with: {sys.executable} -m pip install {package}")
