"""A task that makes one call through a real client, and lets its error propagate."""

import ftplib
import socket
from contextlib import closing
from functools import partial
from pathlib import Path

import redis
from celery import shared_task
from django.db import connection
from django.db.utils import ConnectionHandler

from celery_resilient import Policy, ResilientTask
from tests.classify import clients
from tests.classify.support import LONG
from tests.project import config


def _at_port(client):
    return lambda port: client(f"http://127.0.0.1:{port}", LONG)


def _upload(url, timeout):
    clients.s3(url, timeout).upload_file(__file__, "bucket", "key")


def _download(url, timeout):
    clients.s3(url, timeout).download_file("bucket", "key", Path(config.read()["folder"], "download"))


def _put(url, timeout):
    clients.s3(url, timeout).put_object(Bucket="bucket", Key="key")


def _transact(url, timeout):
    clients.aws_client("dynamodb", url, timeout).transact_write_items(TransactItems=[{}])


def _ftp(port):
    with closing(ftplib.FTP(timeout=LONG)) as ftp:
        ftp.connect("127.0.0.1", port)


def _postgres(state):
    with connection.cursor() as cursor:
        cursor.execute(f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$")


def _mysql(database, number):
    with closing(ConnectionHandler({"default": database})["default"]) as other, other.cursor() as cursor:
        cursor.execute(f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {number}")


def _redis_pipeline(port, reply):
    with redis.Redis("127.0.0.1", port, protocol=2) as client:
        client.pipeline().ping().eval(f"return redis.error_reply('{reply} no')", 0).execute()


class ErpError(Exception):
    pass


def _wraps_without_from(port):
    try:
        socket.create_connection(("127.0.0.1", port))
    except OSError as error:
        raise ErpError(f"no stock: {error}")  # noqa: B904


def _has_a_bug_in_its_handler(port):
    try:
        socket.create_connection(("127.0.0.1", port))
    except OSError as error:
        return error.response


_BY_URL = (clients.ALL | clients.UNLISTED) | {
    "upload_file": _upload,
    "download_file": _download,
    "put_object": _put,
    "transact_write_items": _transact,
    "bedrock stream": clients.with_bedrock_stream,
    "openai stream": partial(clients.with_openai, stream=True),
    "google-auth": clients.with_google_auth,
}
_CALLS = {name: _at_port(client) for name, client in _BY_URL.items()} | {
    "pymongo": clients.with_pymongo,
    "paramiko": clients.with_paramiko,
    "kafka": clients.with_kafka,
    "ftplib": _ftp,
    "postgres": _postgres,
    "mysql": _mysql,
    "redis pipeline": _redis_pipeline,
    "wraps without from": _wraps_without_from,
    "bug in a handler": _has_a_bug_in_its_handler,
}


@shared_task(base=ResilientTask, policy=Policy("classified", max_attempts=2, delay=0))
def calls(client, *args):
    _CALLS[client](*args)
