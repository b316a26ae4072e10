PYTHON ?= python3
BIN := .venv/bin
# A file's tests stay together, so that they share their ranks.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: install demo test test-all lint gpu-check

install: .venv/installed

# torch goes first and alone, so that pip takes the pinned build and no other.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r constraints.txt
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/batchline run examples/requests.jsonl -o results.jsonl --pipeline 2
	@$(BIN)/python examples/show.py results.jsonl

test: install
	$(PYTEST)

test-all: install
	$(PYTEST) -m ''

# Installs nothing: the checkout is linked as `batchline`, beside the torch, transformers and Triton at hand.
gpu-check:
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU here.")'
	mkdir -p build/linked && ln -sfn ../.. build/linked/batchline
	PYTHONPATH=$(CURDIR)/build/linked HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q tests/gpu
	PYTHONPATH=$(CURDIR)/build/linked HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
