"""Throwaway servers, each started from the installed program on a loopback port of its own.

with Redis(durable=True) as redis:
    url = redis.fresh_url()
    redis.kill()
    redis.start()
"""

from .mariadb import MariaDB
from .mysql import MySQL
from .postgres import PgBouncer, Postgres
from .programs import MissingProgram, find_program
from .rabbitmq import RabbitMQ
from .redis import Redis

__all__ = ["MariaDB", "MissingProgram", "MySQL", "PgBouncer", "Postgres", "RabbitMQ", "Redis", "find_program"]
