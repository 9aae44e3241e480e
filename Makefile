PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.DEFAULT_GOAL := test
.PHONY: demo test test-thorough test-targets test-exhaustive test-ptxsim test-oldest lint bench gpu-report tune figures notebooks

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST)

# PTXSIM is the folder that holds the ptxsim package. With it, slow kernel tests are left to test-ptxsim.
test-thorough: $(VENV)/.dev
	$(PYTEST) --thorough -m "slow$(if $(PTXSIM), and not kernel)"

test-ptxsim: $(VENV)/.dev
	PYTHONPATH=$(PTXSIM) $(PYTEST) --ptxsim -m kernel

test-targets: $(VENV)/.dev
	$(PYTEST) --thorough --all-targets -m targets

test-exhaustive: $(VENV)/.dev
	PYTHONPATH=$(PTXSIM) $(PYTEST) $(if $(PTXSIM),--ptxsim) --thorough --all-targets --exhaustive \
		-m "targets or exhaustive or repeats_a_compilation"

# The oldest releases that we support, in an environment of their own. torch 2.11 brings Triton 3.6.
test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="torch==2.11.0 torchvision==0.26.0"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

figures: $(VENV)/.dev
	$(BIN)/python -m bench.figures

notebooks: $(VENV)/.notebooks
	$(BIN)/python -m notebooks.refresh $(ARGS)

# These two install nothing: a GPU machine has its own build of torch, and may have no network.
gpu-report:
	PYTHONPATH=reference$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench.gpu_report $(ARGS)

tune:
	PYTHONPATH=reference$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench.tune $(ARGS)

# One stamp file for each extra that is installed. mmdet3d's models need only numba; the rest would pin NumPy 1.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[$*]" $(PINS)
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps mmdet3d==1.4.0)
	touch $@
