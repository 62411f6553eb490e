"""The built-in rules, one module a family of libraries."""

from celery_resilient.classify.families import (
    aws,
    brokers,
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
    tasks,
)

_MODULES = (aws, brokers, google, http, llm, mysql, orm, postgres, smtp, sockets, sqlite, stripe, tasks)

FAMILIES = tuple(family for module in _MODULES for family in module.FAMILIES)
