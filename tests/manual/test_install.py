"""The quickstart, followed in a new Django project as it is written."""

import os
import shlex
import subprocess
import sys
import zipfile

import pytest

from tests.manual.pages import ROOT, blocks, file_of
from tests.support.servers.base import free_port
from tests.support.stack import Process, eventually

QUICKSTART, README = ROOT / "docs" / "quickstart.md", ROOT / "README.md"
PACKAGES = [ROOT / "celery_resilient", *(ROOT / "django_app").glob("*/")]
ENV = {
    name: value for name, value in os.environ.items() if name not in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH")
}


def run(*command, cwd=ROOT, **env):
    done = subprocess.run(command, cwd=cwd, env=ENV | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which is what `build` does when it is asked for neither."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(
    params=[
        "here",
        pytest.param("wheel", marks=pytest.mark.install),
        pytest.param("git", marks=pytest.mark.install),
    ]
)
def python(request, tmp_path):
    if request.param == "here":
        return sys.executable
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    source = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    run(tmp_path / "venv/bin/pip", "install", source, "celery[redis]", cwd=tmp_path)
    return tmp_path / "venv/bin/python"


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    in_tree = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and package.name.isidentifier()
    }
    assert in_tree - set(zipfile.ZipFile(wheel).namelist()) == set()


def test_the_quickstart_gets_a_new_user_to_a_resolved_letter(python, redis, page, tmp_path, request):
    project, port = tmp_path / "project", free_port()
    project.mkdir()
    run(python, "-m", "django", "startproject", "mysite", ".", cwd=project)
    run(python, "manage.py", "startapp", "shop", cwd=project)
    assert blocks(README, "python")[1] in blocks(QUICKSTART, "python")
    for block in blocks(QUICKSTART, "python"):
        path, is_added = file_of(block)
        with (project / path).open("a" if is_added else "w") as file:
            file.write(block.replace("redis://localhost:6379/0", redis.fresh_url()))
    run(python, "manage.py", "migrate", cwd=project)
    superuser = ("createsuperuser", "--noinput", "--username=admin", "--email=admin@example.com")
    run(python, "manage.py", *superuser, cwd=project, DJANGO_SUPERUSER_PASSWORD="secret")

    def start(name, *arguments):
        process = Process(arguments, tmp_path / name, ENV | {"C_FORCE_ROOT": "1"}, python=python, cwd=project)
        request.addfinalizer(process.kill)
        return process

    worker = start("worker.log", "-m", "celery", "-A", "mysite", "worker", "-l", "INFO", "-c", "2")
    start("web.log", "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}")
    [send] = [line for block in blocks(QUICKSTART, "sh") for line in block.splitlines() if " shell " in line]
    assert send in README.read_text()
    run(python, *shlex.split(send)[1:], cwd=project)
    eventually(lambda: "'A1'" in worker.log and "is a dead letter" in worker.log, timeout=90)
    assert blocks(QUICKSTART, "text")[0].strip() in worker.log

    missing = []
    page.on(
        "response",
        lambda response: (
            response.status < 400 or "/static/" not in response.url or missing.append(response.url)
        ),
    )
    eventually(lambda: page.goto(f"http://127.0.0.1:{port}/admin/"))
    page.fill("[name=username]", "admin")
    page.fill("[name=password]", "secret")
    page.click("[type=submit]")
    page.get_by_role("link", name="Dead letters").first.click()
    page.get_by_role("link", name="shop.tasks.send_order").first.click()
    page.get_by_role("link", name="Edit arguments").click()
    page.get_by_label("Positional arguments").fill('[{"sku": "B2"}]')
    page.get_by_role("button", name="Save and replay").click()
    eventually(lambda: "'B2'" in worker.log, timeout=60)
    eventually(lambda: page.reload() and page.inner_text("#status") == "Resolved")
    assert missing == []
