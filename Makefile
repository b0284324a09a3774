# Needs Python 3.11 or newer, and make. Every target builds .venv first if it is out of date.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
DEMO ?= build/demo
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip
LOCKED := --no-deps --requirement requirements.lock
READY := $(VENV)/.ready

.PHONY: install test lint demo lock check-install

install: $(READY)

# uv installs several times faster. It ignores pip's settings, such as a mirror, so pip stands by.
$(READY): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("distreg needs Python 3.11 or newer: run make PYTHON=/path/to/python")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode $(LOCKED) || \
		$(PIP) install --quiet --compile $(LOCKED)
	$(PIP) install --quiet --no-deps --editable .
	$(PIP) check
	$(BIN)/python -m compileall -q distreg_dask storage flows
	touch $@

# One BLAS thread for each test process. Tests that share a server are in one xdist group.
test: $(READY)
	PATH="$(BIN):$$PATH" OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 \
		$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadgroup $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: $(READY)
	PATH="$(BIN):$$PATH" sh examples/demo/run.sh $(DEMO)

# Versions that are locked stay, unless ARGS=--upgrade.
lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock $(ARGS)

# Installs a wheel and a git URL of the last commit, and runs the flow with each.
check-install: $(READY)
	UV="$(BIN)/uv" sh deploy/check_install.sh $(or $(ARGS),3.11 3.13)
