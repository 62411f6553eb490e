"""The manual's way to the pages, for a project that has none of Django's contrib apps."""

import os
import re
import subprocess
import sys

from tests.support.stack import ROOT

SETTINGS = """
SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["testserver"]
INSTALLED_APPS = ["django_celery_resilient"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
"""
VISIT = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0, skip_checks=False)
client = Client()
client.force_login(User.objects.create_superuser("olga"))
print(client.get("/admin/django_celery_resilient/overview/").content.decode())
"""


def test_the_documented_settings_serve_the_pages(tmp_path):
    section = (ROOT / "docs/admin.md").read_text().partition("## A project without")[2].partition("\n## ")[0]
    ops, urls = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    (tmp_path / "mysite").mkdir()
    for name, source in (("settings", SETTINGS), ("ops", ops), ("ops_urls", urls)):
        (tmp_path / "mysite" / f"{name}.py").write_text(source)
    command = [sys.executable, "-m", "django", "shell", "-c", VISIT]
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "mysite.ops"}
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert "No worker is alive" in ran.stdout, ran.stderr
