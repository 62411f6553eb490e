PYTHON ?= python3
JOBS ?= 5
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -n $(JOBS)

# The ledger's SQL is tested on SQLite with everything else, then again on each server.
LEDGER_TESTS := tests/ledger tests/kit/test_unique.py
DATABASE_TESTS := tests/admin tests/commands tests/flow tests/secrets tests/workflows

# `django.tasks` needs Django 6, which needs Python 3.12.
NEWER_PYTHON ?= $(shell for each in python3.13 python3.12 ~/.pyenv/versions/3.1[23].*/bin/python; do \
	$$each -c '' 2>/dev/null && echo $$each && break; done)

.PHONY: test test-extended test-django6 test-install lint demo bench chaos

test: .venv/has-test .venv/has-test-clients .venv/has-test-beat
	$(PYTEST) -m 'not install and not extended'
	$(PYTEST) --database=postgres $(LEDGER_TESTS) tests/admin/test_lists.py
	$(PYTEST) --database=mariadb $(LEDGER_TESTS)
	$(if $(NEWER_PYTHON),$(MAKE) test-django6,@echo "Skipped tests/django_tasks: there is no Python 3.12 or 3.13.")

test-extended: .venv/has-test .venv/has-test-clients .venv/has-test-beat
	$(PYTEST) -m extended
	$(PYTEST) --database=postgres $(DATABASE_TESTS)
	$(PYTEST) --database=mariadb $(DATABASE_TESTS)

test-django6: .venv/django6/has-test
	.venv/django6/bin/python -m pytest tests/django_tasks

.venv/django6/has-test: setup.cfg
	$(NEWER_PYTHON) -m venv .venv/django6
	.venv/django6/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[test]' 'Django>=6'
	touch $@

# Installs the wheel, and the last commit by its git URL, in clean environments.
test-install: .venv/has-test
	$(BIN)/python -m pytest -m install tests/manual

# mypy's Django plugin loads the test settings, and with them the test dependencies.
lint: .venv/has-lint .venv/has-test .venv/has-test-clients
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: .venv/has-demo
	$(BIN)/celery-resilient-demo $(ARGS)

bench: .venv/has-bench .venv/has-test
	$(BIN)/python -m bench $(ARGS)

chaos: .venv/has-test
	$(BIN)/python -m tests.chaos $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# Installs one extra, and puts both source roots on sys.path for tools that ignore setuptools' import hook.
.venv/has-%: setup.cfg | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	printf '%s\n' "$(CURDIR)" "$(CURDIR)/django_app" \
		> "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/source-roots.pth"
	touch $@
