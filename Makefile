PYTHON ?= python3
BIN := .venv/bin
# A file's tests stay together, so that they share their ranks. Many tests mostly wait, so four run on two cores.
# Where the environment forbids bytecode files, each of the tests' processes would compile the source anew.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder

# On Linux the usual torch brings gigabytes of CUDA libraries. Without NVIDIA's driver, prefer PyTorch's CPU build.
TORCH_SOURCE ?= $(if $(shell command -v nvidia-smi),,--find-links https://download.pytorch.org/whl/cpu/torch/)

.PHONY: install install-dev demo test test-quick test-all fuzz lint benchmarks gpu-check

install: .venv/installed
install-dev: .venv/installed-dev

# torch goes first and alone, so that pip takes the pinned build and no other.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --retries 1 $(TORCH_SOURCE) -r constraints.txt
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/batchline run examples/requests.jsonl -o results.jsonl --pipeline 2
	@$(BIN)/python examples/show.py results.jsonl

test: install-dev
	$(PYTEST)

test-quick: install-dev
	$(PYTEST) -n 2 -m quick

test-all: install-dev
	$(PYTEST) -m ''

# The property tests of the readers, and beside them those of the parameters, with new seeds for ten minutes.
fuzz: install-dev
	$(MAKE) -j2 fuzz-inputs fuzz-protocol

fuzz-%:
	end=$$(($$(date +%s) + 600)); while [ $$(date +%s) -lt $$end ]; do \
	  HYPOTHESIS_PROFILE=fuzz $(BIN)/pytest -q -m hypothesis tests/jobs/$* || exit 1; done

# Rewrites the tables in docs/performance.md. Flags go in ARGS, as in ARGS='--only throughput'.
benchmarks: install-dev
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing: the checkout is linked as `batchline`, beside the torch, transformers and Triton at hand.
gpu-check:
	$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU here.")'
	mkdir -p build/linked && ln -sfn ../.. build/linked/batchline
	PYTHONPATH=$(CURDIR)/build/linked HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q tests/gpu
	PYTHONPATH=$(CURDIR)/build/linked HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.gpu_peers

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
