VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0

.PHONY: setup frameworks demo test test-all test-thresholds test-gpu test-install test-windows lint check bench margins published

setup: $(VENV)/ready  ## Make a virtual environment with everything that development needs

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[dev]'
	touch $@

frameworks: setup  ## Add TensorFlow, JAX, Keras 2, PyTensor and ONNX, whose tests skip without them
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[frameworks]'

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
	$(PYTHON) -m pytest tests/sides/torch/test_gpu.py tests/sides/frameworks/test_keras_gpu.py -rs

test-install: setup  ## Install from a wheel and from a git URL, and run outside the checkout
	.ci/installs $(BIN)/python

test-windows: setup  ## The core tests, and a trace there and back, on Windows builds under Wine; ARGS=tests/cli
	.ci/windows $(BIN)/python $(ARGS)

lint: setup  ## Style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test-all test-thresholds test-install  ## What CI runs

bench: setup  ## Cost and right answers beside other tools; ARGS='resnet --devices cpu,cuda+tf32=off'
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[bench]'
	$(BIN)/python -m tests.benchmarks $(ARGS)

margins: setup  ## How near healthy models come to each limit
	$(BIN)/python -m tests.benchmarks.margins

published: frameworks  ## The verdict on published models, which it downloads
	$(BIN)/python -m tests.benchmarks.published $(ARGS)
