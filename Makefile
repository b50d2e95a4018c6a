PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
PEER_PYTHON ?= python3.11
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL := $(PIP_INSTALL) --constraint constraints.txt

# With an NVIDIA GPU, `make run EXTRAS=cuda` adds JAX's CUDA build and nvCOMP.
EXTRAS ?=
COMMA := ,
WITH_EXTRAS := .venv/installed- $(addprefix .venv/installed-,$(subst $(COMMA), ,$(EXTRAS)))
ARGS ?=

.PHONY: run test test-slow test-install test-images lint bench bench-peers gpu-check soak lock

run: $(WITH_EXTRAS)
	$(BIN)/spillway-train ppo --env Breakout-MinAtar --pack $(ARGS)

test: .venv/installed-dev $(WITH_EXTRAS)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-slow: .venv/installed-dev .venv/installed-craftax .venv/slow-requirements
	$(BIN)/pytest --numprocesses 2 -m slow $(ARGS)

test-install: .venv/installed-dev
	$(BIN)/pytest -m install $(ARGS)

test-images: .venv/installed-dev
	$(BIN)/pytest -m images $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench .venv/installed-craftax $(WITH_EXTRAS)
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/installed-dev .venv/installed-craftax .venv/installed-cuda
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# The peers have environments of their own: Reverb needs an old TensorFlow, and Python 3.11 as PEER_PYTHON.
bench-peers: .cache/reverb/installed .cache/peers/installed

.cache/%/installed: benchmarks/requirements-%.txt
	$(if $(filter reverb,$*),$(PEER_PYTHON),$(PYTHON)) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

soak: .venv/installed-
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Needs uv. Add ARGS=--upgrade to move the pins.
lock:
	uv pip compile pyproject.toml core/pyproject.toml --all-extras --universal --python-version $(PYTHON_VERSION) \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

# Without the constraints, since PyTorch's CUDA build needs other NVIDIA libraries than those pinned for JAX.
.venv/slow-requirements: tests/requirements-slow.txt .venv/installed-dev
	$(PIP_INSTALL) --requirement $<
	@touch $@

has_the_version = $(1) --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).'

.venv/created: .python-version
	@$(call has_the_version,$(PYTHON)) || \
		{ echo 'This needs Python $(PYTHON_VERSION). Install it, or name it with make PYTHON=/path/to/python' >&2; exit 1; }
	@[ ! -e .venv ] || $(call has_the_version,$(BIN)/python) || \
		{ echo '.venv does not have Python $(PYTHON_VERSION). Move or delete it, and make will make a new one' >&2; exit 1; }
	$(PYTHON) -m venv .venv
	@touch $@

.venv/installed-: pyproject.toml constraints.txt .venv/created
	@echo "Installing Spillway into .venv"
	@$(INSTALL) --editable .
	@touch $@

# Not the extra, which brings pygame. Only Craftax's own game window needs that, and it has no wheel for Python 3.14.
.venv/installed-craftax: constraints.txt .venv/installed-
	@echo "Installing Craftax into .venv"
	@$(INSTALL) --no-deps craftax imageio
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt .venv/created
	@echo "Installing Spillway with [$*] into .venv"
	@$(INSTALL) --editable '.[$*]'
	@touch $@ .venv/installed-
