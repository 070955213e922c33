PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The extra that suits the GPU: CUDA 13 needs driver 580 and sm_75. `make CUDA=none ...` ignores the GPU.
GPU_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' '/^[0-9]/ { print ($$1 + 0 < 580 || $$2 ~ /^([56]\.|7\.[02])/) ? "cuda12" : "cuda13"; exit }')
CUDA ?= $(or $(GPU_EXTRA),none)

# The tests compile every kernel, which takes NVRTC but no GPU, and compare with PyTorch.
TEST_CUDA := $(subst none,cuda13,$(CUDA))
TORCH ?= $(if $(filter cuda12,$(CUDA)),torch==2.10.0,torch==2.13.0)
PINS ?=  # further requirements for the tests' environment

# In a recipe: the extra for the CUDA of the environment's PyTorch, or else $(1). A process can use only one.
extra = $$($(BIN)/python -c 'import torch; print("cuda" + torch.version.cuda[:2])' 2>/dev/null || echo $(1))

RUN_ENV := $(VENV)/.run-$(CUDA)
DEV_ENV := $(VENV)/.dev-$(TEST_CUDA)

.PHONY: demo test lint

demo: $(RUN_ENV)
	$(BIN)/python examples/demo.py

# The first line says what to install if LightGBM cannot load, in place of a failure in many tests.
test: $(DEV_ENV)
	@$(BIN)/python -c 'import sys; sys.tracebacklimit = 0; import algosel.model.training.boosting'
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(DEV_ENV)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(RUN_ENV): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".$(if $(filter-out none,$(CUDA)),[$(call extra,$(CUDA))])"
	touch $@

$(DEV_ENV): pyproject.toml | $(BIN)/python
	$(if $(TORCH),$(BIN)/python -m pip install --quiet $(TORCH))
	$(BIN)/python -m pip install --quiet -e ".[dev,$(call extra,$(TEST_CUDA))]" $(TORCH) $(PINS)
	touch $@
