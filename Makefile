PYTHON ?= python3
VENV ?= .venv
MODEL ?=
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint golden bench sweeps

demo: $(READY)
	$(BIN)/torchrun --nproc-per-node 2 --standalone --local-addr 127.0.0.1 examples/finetune.py --model "$(MODEL)"

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not long"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p spmd_compiler

golden: $(READY)
	EXPECTTEST_ACCEPT=1 $(BIN)/python -m pytest -q golden_graphs

bench: $(READY)
	$(BIN)/python -m tools.bench_layouts --link 50
	$(BIN)/python -m tools.bench_scale context --link 10
	$(BIN)/python -m tools.bench_scale experts --link 50
	$(BIN)/python -m tools.bench_scale micro_batches attention_memory
	$(BIN)/python -m tools.bench
	$(BIN)/python -m tools.bench_trainer
	$(BIN)/python -m tools.startup
	$(BIN)/python -m tools.measure_plans mistral --link 50
	$(BIN)/python -m tools.cluster_plans
	$(BIN)/python -m tools.solver_gap
	$(BIN)/python -m tools.overheads
	$(BIN)/python -m tools.soak

sweeps: $(READY)
	$(BIN)/python -m pytest -q -n 2 -m long
	$(BIN)/python -m tools.sweep_ops simulated
	$(BIN)/python -m tools.sweep_ops compiled
	$(BIN)/python -m tools.sweep_ops table > docs/ops.md
	$(BIN)/python -m tools.sweep_models

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
