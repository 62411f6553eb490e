"""The rules for particular libraries, with one module for each family of them."""

from celery_resilient.classify.families import (
    aws,
    brokers,
    celery_errors,
    curl,
    ftp,
    google,
    http,
    llm,
    mysql,
    orm,
    postgres,
    smtp,
    sockets,
    sqlite,
    stripe,
)

_MODULES = (
    aws,
    brokers,
    curl,
    ftp,
    google,
    http,
    llm,
    mysql,
    orm,
    postgres,
    smtp,
    sockets,
    sqlite,
    stripe,
    celery_errors,
)

FAMILIES = tuple(family for module in _MODULES for family in module.FAMILIES)
