PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal

.PHONY: install train test test-full crash-campaign lint bench gpu-report

# Trains the default model, or whatever ARGS say: make train ARGS="train.steps=100"
train: .venv/.core
	$(BIN)/lmexp $(ARGS)

install: .venv/.all

test: .venv/.test
	$(PYTEST) -m "not full" $(ARGS)

test-full: install
	$(PYTEST) $(ARGS)

crash-campaign: install
	LMEXP_CRASH_ROUNDS=50 $(PYTEST) tests/launch/test_crashes.py

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q --noconftest tests/test_imports.py

bench: .venv/.peers
	$(BIN)/python benchmarks/speed.py $(ARGS)

# Eight minutes on one GPU. Without one: make gpu-report ARGS=--rehearse
gpu-report: .venv/.core
	@$(BIN)/python benchmarks/gpu_report.py $(ARGS)

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.test: .venv/.core
	$(BIN)/pip install -c constraints.txt -e ".[torchao,test]"
	touch $@

.venv/.lint: .venv/.test
	$(BIN)/pip install -c constraints.txt -e ".[lint]"
	touch $@

# After the core, since DeepSpeed's build looks for torch.
.venv/.all: .venv/.lint
	$(BIN)/pip install -c constraints.txt -e ".[deepspeed,tensorboard,sweeps,lm-eval,test-full]"
	touch $@

.venv/.peers: .venv/.core
	$(BIN)/pip install -c constraints.txt -e ".[bench,torchao]"
	touch $@
