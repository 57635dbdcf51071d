PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench

demo: .venv/ready
	$(BIN)/graphopt train quadtank

test: .venv/ready
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --ignore tests/solvers/test_mpi.py
	$(BIN)/pytest -q tests/solvers/test_mpi.py  # ranks that wait keep a core busy

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck

docs: .venv/ready
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

bench: .venv/ready
	$(BIN)/python -m pip install --quiet --only-binary :all: --editable ".[bench]"
	$(BIN)/python docs/benchmarks/training.py
	$(BIN)/python docs/benchmarks/controllers.py
	$(BIN)/python docs/benchmarks/solving.py
	$(BIN)/python docs/benchmarks/modelling.py
	$(BIN)/python -m pip install --quiet --no-deps qpth  # it pins NumPy 1, and runs on 2
	$(BIN)/python docs/benchmarks/layers.py
	$(BIN)/python docs/benchmarks/opf.py
	$(BIN)/python docs/benchmarks/proxy.py
	$(BIN)/python docs/benchmarks/security.py
	$(BIN)/python docs/benchmarks/commands.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --only-binary :all: --editable ".[dev]"
	touch $@
