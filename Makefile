PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CUDA 13 needs driver 580 or later. `make CUDA=none ...` ignores the GPU's driver.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
CUDA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12),none)

# The tests compile every kernel, which takes NVRTC but no GPU, and compare with PyTorch.
TEST_CUDA := $(subst none,cuda13,$(CUDA))
TORCH ?= $(if $(filter cuda12,$(CUDA)),torch==2.10.0,torch==2.13.0)

RUN_ENV := $(VENV)/.run-$(CUDA)
DEV_ENV := $(VENV)/.dev-$(TEST_CUDA)

.PHONY: demo test lint

demo: $(RUN_ENV)
	$(BIN)/python examples/demo.py

test: $(DEV_ENV)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(DEV_ENV)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(RUN_ENV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".$(if $(filter-out none,$(CUDA)),[$(CUDA)])"
	touch $@

$(DEV_ENV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev,$(TEST_CUDA)]" $(TORCH)
	touch $@
