# Each target sets up all that it needs in $(VENV). Only Python 3.10 or later and g++ 11 or later must be there.
PYTHON ?= python3
VENV ?= .venv
# What pip is asked for. For another build of torch, set this or pip's own variables, such as PIP_INDEX_URL.
TORCH ?= torch>=2.10
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# pip's toolkit stands in for a system nvcc that is missing or older than 12.9.
SYSTEM_CUDA := $(shell (nvcc --version || /usr/local/cuda/bin/nvcc --version) 2>/dev/null | grep -E 'release (12\.9|1[3-9])')
TOOLKIT := $(if $(SYSTEM_CUDA),,'cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.*')
NATIVE_FILES = $(shell find include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PACKAGE_FILES := CMakeLists.txt pyproject.toml $(shell find benchmarks cmake include src python tests/simulator -not -path '*/__pycache__*')

.PHONY: bench test test-gpu simulate fuzz sanitize lint format install clean

bench: install
	$(BIN)/python -m fusewright bench $(ARGS)

test: install
	$(BIN)/python -m pytest $(ARGS)

# As `test`, but a missing GPU is a failure instead of a skip.
test-gpu: install
	FUSEWRIGHT_REQUIRE_GPU=1 $(BIN)/python -m pytest $(ARGS)

# Those of the GPU's tests that are small enough, with the CPU interpreting the kernels.
simulate: install
	library=$$(ls -t $(CURDIR)/build/*/simulator/libfusewright.so.2) && \
	  LD_PRELOAD=$$(echo "$$library" | head -n 1) $(BIN)/python -m pytest -m simulable $(ARGS)

CASES ?= 22000
fuzz: install
	FUSEWRIGHT_REQUIRE_GPU=1 FUSEWRIGHT_CASES=$(CASES) $(BIN)/python -m pytest -k test_random_calls $(ARGS)

sanitize: install
	$(BIN)/python tests/python/sanitize.py $(ARGS)

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_FILES)
	$(BIN)/mypy

format: $(VENV)/.linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_FILES)

install: $(VENV)/.installed

clean:
	rm -rf build dist wheelhouse $(VENV)

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' $(TOOLKIT) 'scikit-build-core>=0.11' 'pybind11>=3' 'cmake>=3.26' ninja
	touch $@

# Without isolation, so that the build folder is kept.
$(VENV)/.installed: $(VENV)/.tools $(PACKAGE_FILES)
	@echo 'Building fusewright: a few minutes the first time.'
	$(BIN)/pip install --quiet --no-build-isolation --config-settings 'build-dir=build/{wheel_tag}' \
	  --config-settings cmake.define.FUSEWRIGHT_SIMULATOR=ON '.[test]' '$(TORCH)'
	touch $@

$(VENV)/.linters: $(VENV)/.tools requirements-lint.txt
	$(BIN)/pip install --quiet --requirement requirements-lint.txt
	touch $@

include tools/wheels.mk
