PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: test test-targets test-ptxsim lint

test: $(VENV)/.dev
	$(PYTEST)

test-targets: $(VENV)/.dev
	$(PYTEST) tests/test_targets.py --all-variants

# PTXSIM is the folder that holds the ptxsim package.
test-ptxsim: $(VENV)/.dev
	PYTHONPATH=$(PTXSIM) $(PYTEST) --ptxsim -m kernel

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# One stamp file for each extra that is installed.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[$*]"
	touch $@
