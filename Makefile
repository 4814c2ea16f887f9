PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
GPU_TESTS := tests/kernels/gpu tests/table/gpu tests/ops tests/nn tests/optim tests/models/deep/test_on_gpu.py
GPU_WORKERS ?= 8

.PHONY: demo test test-gpu bench-gpu lint bench-env

demo: $(VENV)/.package
	$(BIN)/manyhot demo

# The two workers share the cores, so idle threads must not spin.
test: $(VENV)/.dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# These two install nothing: $(PYTHON) brings its own CUDA build of torch.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest --backend cuda --numprocesses $(GPU_WORKERS) tests/kernels/gpu/test_each_kernel.py
	PYTHONPATH=src $(PYTHON) -m pytest --backend cuda --numprocesses $(GPU_WORKERS) $(GPU_TESTS)

bench-gpu:
	$(PYTHON) -m benchmarks gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench-env: $(VENV)/.bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@ $(VENV)/.package
