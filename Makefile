PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
# Kernels run on a device of their own, and fresh memory isn't zero.
PTXSIM := PTXSIM_DEVICE=1 PTXSIM_POISON=0xFF $(PYTEST) --ptxsim
# Every supported Triton but the newest torch's.
OTHER_TRITONS := 3.6 3.7 3.8
# For test-releases. Those of Ultralytics have every rule that its seams know.
ULTRALYTICS := 8.3.200 8.3.253 8.4.0 8.4.30 8.4.60 8.4.93 8.4.110 8.4.150 8.4.170 newest
TRANSFORMERS := 4.57.6 5.10.4 5.22.2 newest

.DEFAULT_GOAL := test
.PHONY: demo test test-thorough test-ptxsim test-tritons test-releases test-targets test-exhaustive lint bench gpu-report tune model api figures notebooks

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo $(ARGS)

test: $(VENV)/.dev
	$(PYTEST)

# The slow tests of kernels are left to test-ptxsim.
test-thorough: $(VENV)/.dev
	$(PYTEST) --thorough -m "slow and not kernel"

test-ptxsim: $(VENV)/.dev
	$(PYTEST) tools/ptxsim/test_ptxsim.py
	$(BIN)/python -m pytest tools/ptxsim/test_device.py
	$(PTXSIM) -m kernel

test-tritons: $(OTHER_TRITONS:%=test-triton-%)

test-triton-%: $(VENV)/triton-%
	PYTHONPATH=$(VENV)/triton-$* $(PYTEST) -m every_triton tests/contract
	PYTHONPATH=$(VENV)/triton-$* $(PTXSIM) -m "every_triton and kernel" tests/contract

test-releases: $(ULTRALYTICS:%=test-ultralytics-%) $(TRANSFORMERS:%=test-transformers-%)

# Each release goes into a folder of its own, ahead of the one that the tests pin.
define test_release
	$(PIP) --upgrade --no-compile --no-warn-conflicts $(2) --target $(VENV)/$@ "$(1)$(3)$(if $(filter newest,$*),,==$*)"
	YOLO_OFFLINE=true PYTHONPATH=$(abspath $(VENV)/$@) $(BIN)/python -m tritonops patches $(1)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath $(VENV)/$@) $(BIN)/python -m pytest -q --thorough \
		tests/patches/test_releases.py tests/patches/test_ultralytics_runs.py -k "$(1) and (test_releases or export and yolo11n and not seg)"
endef

test-ultralytics-%: $(VENV)/.dev
	$(call test_release,ultralytics,--no-deps)

test-transformers-%: $(VENV)/.dev
	$(call test_release,transformers,,[kernels])

# Such as test-torch-2.11: make test on that torch and its Triton, in an environment of their own.
test-torch-%:
	$(MAKE) test VENV=.venv-$* PINS="'torch==$*.*'"

# Triton 3.8 is the last that supports gfx1030.
test-targets: $(VENV)/triton-3.8
	$(PYTEST) --thorough --all-targets -m targets
	PYTHONPATH=$< $(PYTEST) --thorough --all-targets tests/contract/test_targets.py -k gfx1030

test-exhaustive: $(VENV)/.dev
	$(PTXSIM) --thorough --all-targets --exhaustive -m "targets or exhaustive or repeats_a_compilation"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

model: $(VENV)/.dev
	$(BIN)/python -m bench.model $(ARGS)

api: $(VENV)/.dev
	$(BIN)/python -m tools.api_index

figures: $(VENV)/.dev
	$(BIN)/python -m bench.figures

notebooks: $(VENV)/.notebooks
	$(BIN)/python -m notebooks.refresh $(ARGS)

# These two install nothing: a GPU machine has its own build of torch, and may have no network.
gpu-report:
	PYTHONPATH=reference$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench.gpu_report $(ARGS)

tune:
	PYTHONPATH=reference$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench.tune $(ARGS)

$(OTHER_TRITONS:%=$(VENV)/triton-%): $(VENV)/triton-%: | $(VENV)/.dev
	$(PIP) --no-deps --target $@ "triton==$*.*"

# One stamp file for each extra that is installed. mmdet3d's models need only numba; the rest would pin NumPy 1.
$(VENV)/.%: pyproject.toml $(filter %.txt,$(PINS))
	test -d $(BIN) || $(PYTHON) -m venv $(VENV)
	$(PIP) -e ".[$*]" $(PINS)
	$(if $(filter dev,$*),$(PIP) --no-deps mmdet3d==1.4.0)
	touch $@
