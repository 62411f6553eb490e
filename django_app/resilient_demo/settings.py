"""The shop's settings. Of these, celery-resilient needs only its line in INSTALLED_APPS."""

from pathlib import Path

import dj_database_url

from resilient_demo import folder_broker
from resilient_demo.choices import HOST, Choices

_chosen = Choices.read()
_folder = Path(_chosen.folder)

INSTALLED_APPS = [
    "resilient_demo",
    "django_celery_resilient",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
]

CELERY_RESILIENT_FLOWER_URL = _chosen.flower_url
ERP_URL = _chosen.erp_url

CELERY_TASK_DEFAULT_QUEUE = folder_broker.QUEUE  # A broker that is shared keeps its own jobs to itself.
CELERY_WORKER_SEND_TASK_EVENTS = True
CELERY_BROKER_URL = _chosen.broker or "filesystem://localhost"
if not _chosen.broker:
    CELERY_BROKER_TRANSPORT = "resilient_demo.folder_broker:Transport"
    CELERY_BROKER_TRANSPORT_OPTIONS = folder_broker.options(_folder)

_database = dj_database_url.parse(_chosen.database or "sqlite://")
if not _chosen.database:
    _database["NAME"] = str(_folder / "shop.sqlite3")
if _database["ENGINE"].endswith("sqlite3"):
    _database["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
    }
DATABASES = {"default": _database}

SECRET_KEY = _chosen.secret_key
ALLOWED_HOSTS = [HOST, "localhost"]
ROOT_URLCONF = "resilient_demo.urls"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
LOGIN_REDIRECT_URL = "tour"
# Cookies ignore ports, so the usual names would log you out of your own project.
SESSION_COOKIE_NAME, CSRF_COOKIE_NAME = "resilient_demo_session", "resilient_demo_csrf"

MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"file": {"class": "logging.FileHandler", "filename": _folder / "web.log", "delay": True}},
    "root": {"handlers": ["file"]},
    "loggers": {"django.server": {"handlers": ["file"], "level": "WARNING", "propagate": False}},
}
