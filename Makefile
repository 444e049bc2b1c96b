PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-quick test-windows lint test-install bench test-cuda-sim test-cuda bench-cuda cuda-simulate cuda-compile

demo: $(VENV)/.runtime
	mkdir -p demo_output
	$(BIN)/poolcli avg --kernel 3 2 2 --stride 2 --force sample_data/head.nii demo_output/head.nii

test: lint
	$(BIN)/python -m compileall -q poolcli
	$(BIN)/pytest -q -n auto --dist worksteal

test-quick: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --dist worksteal -m "not slow"

# On a Windows build of Python under Wine. It needs wine and micromamba on the PATH.
# The tests run in a worker, so that one that Wine aborts fails alone.
test-windows: | $(BIN)/python
	PYTHON=$(BIN)/python tests/wine.sh -m pytest -q -n 1 --max-worker-restart 100 $(PYTEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# From a built wheel and from this repository's git URL, each into a new environment outside the checkout.
test-install: $(VENV)/.dev
	set -e; here=$$PWD; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	$(BIN)/python -m build --quiet --wheel --outdir "$$away"; cd "$$away"; \
	for source in "$$away"/*.whl "git+file://$$here"; do \
		$(PYTHON) -m venv --clear env; env/bin/python -m pip install --quiet "$$source"; \
		env/bin/poolcli avg --kernel 3 2 2 --stride 2 --force "$$here/sample_data/head.nii" out.nii; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.runtime

# The peers are large, so they get their own environment. SECTIONS="files memory" runs only those.
BENCH_VENV ?= .venv-bench

bench: $(BENCH_VENV)/.ready
	$(BENCH_VENV)/bin/python -m benchmarks $(SECTIONS)

$(BENCH_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet --editable ".[bench]"
	touch $@

# The cuda extra is large, so it gets its own environment. CUDA_PYTHON=python3 uses an existing one instead.
CUDA_VENV ?= .venv-cuda
CUDA_PYTHON ?= $(CUDA_VENV)/bin/python
CUDA_READY := $(if $(filter $(CUDA_VENV)/bin/python,$(CUDA_PYTHON)),$(CUDA_VENV)/.ready)

test-cuda-sim: $(CUDA_READY)
	$(MAKE) --no-print-directory -j2 cuda-simulate cuda-compile

cuda-simulate:
	POOLCLI_TEST_CUDA=simulate $(CUDA_PYTHON) -m pytest -q tests/kernels/cuda $(PYTEST_FLAGS)

cuda-compile:
	POOLCLI_TEST_CUDA=compile $(CUDA_PYTHON) -m pytest -q tests/kernels/cuda $(PYTEST_FLAGS)

test-cuda: $(CUDA_READY)
	POOLCLI_TEST_CUDA=run $(CUDA_PYTHON) -m pytest -q tests/kernels/cuda $(PYTEST_FLAGS)

bench-cuda: $(CUDA_READY)
	PYTHONPATH=. $(CUDA_PYTHON) -m benchmarks.cuda

# Without poolcli's format libraries, which these tests must not need.
$(CUDA_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet click google-crc32c hypothesis platformdirs pytest rich tensorstore $$($(PYTHON) -c \
		"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['cuda'])")
	touch $@
