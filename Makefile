PYTHON ?= python3
JOBS ?= 4
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n $(JOBS)

# What depends on the database runs on SQLite with everything else, then again on each server.
DATABASE_TESTS := $(wildcard tests/ledger tests/admin tests/commands)

.PHONY: test test-install lint demo bench chaos

test: .venv/has-test .venv/has-test-clients .venv/has-test-beat
	$(PYTEST)
ifneq ($(DATABASE_TESTS),)
	$(PYTEST) --database=postgres $(DATABASE_TESTS)
	$(PYTEST) --database=mariadb $(DATABASE_TESTS)
endif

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
