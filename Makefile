# Each target sets up what it needs in .venv. PYTHON chooses the interpreter, and ARGS goes to the program.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-interop lint bench bench-all test-gpu

demo: .venv/base.ready
	$(BIN)/python examples/train_lm.py $(ARGS)

test: .venv/dev.ready
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --ignore tests/interop $(ARGS)

test-interop: .venv/dev.ready .venv/peers.ready
	$(BIN)/python -m pytest tests/interop $(ARGS)

lint: .venv/dev.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ONLY picks one of the other benchmarks that docs/performance.md lists, as in `make bench ONLY=sweep`.
bench: .venv/peers.ready
	$(BIN)/python -m benchmarks$(ONLY:%=.%) $(ARGS)

bench-all: .venv/peers.ready
	$(BIN)/python -m benchmarks --suite all
	for each in sweep shapes gpt2 devices remote models keras_models startup; do $(MAKE) bench ONLY=$$each || exit; done

# Needs an NVIDIA GPU, and for the benchmarks CUDA builds of PyTorch and JAX.
test-gpu: .venv/dev.ready .venv/gpu.ready .venv/peers.ready
	$(BIN)/python -m pytest -n auto tests/gpu
	$(BIN)/python -m benchmarks.bandwidth
	$(BIN)/python -m benchmarks --device gpu --suite all

.venv/base.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.ready: .venv/base.ready
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
