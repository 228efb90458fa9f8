VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0

.PHONY: setup frameworks demo test test-all test-thresholds test-gpu gpu-evidence test-standin test-install test-windows lint check bench margins published

setup: $(VENV)/ready  ## Make a virtual environment with everything that development needs

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[dev]'
	touch $@

frameworks: setup  ## Add TensorFlow, JAX, Keras 2, PyTensor, ONNX and the other libraries whose tests skip without them
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[frameworks]'
	$(BIN)/pip install --quiet --no-deps torchvulkan==0.2.1

demo: setup  ## A real diagnosis of a built-in model
	$(BIN)/divergence demo

PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -rsfE

test: setup  ## The quick tests
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: setup  ## Every test that this machine can run; ARGS=tests/cli
	$(PYTEST) $(ARGS)

test-thresholds: setup  ## Loosen each threshold tenfold, and require a test to fail
	$(BIN)/python -m tests.thresholds

# Plain pytest in whatever environment has the GPU's torch: make test-gpu PYTHON=python3
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
test-gpu:  ## The tests that need CUDA
	$(PYTHON) -m pytest tests/devices tests/sides/frameworks/test_keras_gpu.py -m gpu -rs

EVIDENCE ?= build/gpu-evidence
gpu-evidence:  ## On a machine with CUDA: check, the GPU tests and the main commands, with a log and traces
	$(PYTHON) tests/gpu_evidence.py $(EVIDENCE)

STANDIN := tests/support/standin/standin
test-standin: setup  ## Rehearse gpu-evidence on a stand-in for CUDA, which is no GPU. It needs g++
	$(STANDIN) $(BIN)/python -c 'import torch'
	DIVERGENCE_TEST_TIME_FACTOR=3 DIVERGENCE_TEST_BACKEND=torch $(STANDIN) $(BIN)/python tests/gpu_evidence.py build/rehearsal \
		|| { cat build/rehearsal/log.txt; exit 1; }
	$(STANDIN) $(BIN)/pytest -q tests/devices/test_standin_arithmetic.py
	DIVERGENCE_TEST_TRACES=build/rehearsal $(BIN)/pytest -q tests/devices/test_cuda_traces.py

test-install: setup  ## Install from a wheel and from a git URL, and run outside the checkout
	.ci/installs $(BIN)/python

test-windows: setup  ## The core tests, and a trace there and back, on Windows builds under Wine; ARGS=tests/cli
	.ci/windows $(BIN)/python $(ARGS)

lint: setup  ## Style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test-all test-thresholds test-standin test-install  ## What CI runs

bench: setup  ## Cost and right answers beside other tools; ARGS='resnet --devices cpu,cuda+tf32=off'
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[bench]'
	$(BIN)/python -m tests.benchmarks $(ARGS)

margins: setup  ## How near healthy models come to each limit
	$(BIN)/python -m tests.benchmarks.margins

published: frameworks  ## The verdict on published models, which it downloads
	$(BIN)/python -m tests.benchmarks.published $(ARGS)
