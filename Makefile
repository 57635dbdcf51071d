# Python 3.14 comes first, since every optional tool has a build for it. Any newer one will do too. That one is
# sought from outside this folder, where `.python-version` would make pyenv refuse to run it.
path_of = $(shell $(1) -c 'import sys; sys.version_info >= (3, 14) and print(sys.executable)' 2>/dev/null)
PYTHON ?= $(or $(call path_of,python3.14),$(call path_of,cd / && python3),$(call path_of,cd / && python3.15),\
	$(error graphopt needs Python 3.14 or newer. Name it with PYTHON=/path/to/python))
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --only-binary :all: --editable

.PHONY: demo test lint docs bench bench-quick

demo: .venv/has-graphopt
	$(BIN)/graphopt train quadtank

# PyTorch's idle threads would otherwise spin, and starve the other workers.
test: export OMP_WAIT_POLICY = passive
test: .venv/has-dev
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --ignore tests/solvers/test_mpi.py
	$(BIN)/pytest -q tests/solvers/test_mpi.py  # ranks that wait keep a core busy

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck

docs: .venv/has-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

bench-quick: .venv/has-bench
	$(BIN)/python docs/benchmarks/solving.py fastest_peer
	$(BIN)/python docs/benchmarks/cores.py solving layer
	$(BIN)/python docs/benchmarks/training.py target
	$(BIN)/python docs/benchmarks/proofs.py quadtank
	$(BIN)/python docs/benchmarks/controllers.py call
	$(BIN)/python docs/benchmarks/layers.py mpc
	$(BIN)/python docs/benchmarks/start_up.py

bench: .venv/has-bench
	$(BIN)/python docs/benchmarks/training.py
	$(BIN)/python docs/benchmarks/large_borders.py
	$(BIN)/python docs/benchmarks/controllers.py
	$(BIN)/python docs/benchmarks/plants.py
	$(BIN)/python docs/benchmarks/solving.py
	$(BIN)/python docs/benchmarks/first_stages.py expansion 1354_pegase explicit --scenarios 32
	$(BIN)/python docs/benchmarks/risk.py
	$(BIN)/python docs/benchmarks/modelling.py
	$(BIN)/python docs/benchmarks/layers.py
	$(BIN)/python docs/benchmarks/opf.py
	$(BIN)/python docs/benchmarks/proxy.py
	$(BIN)/python docs/benchmarks/security.py
	$(BIN)/python docs/benchmarks/commands.py
	$(BIN)/python docs/benchmarks/start_up.py
	$(BIN)/python docs/benchmarks/cores.py

.venv/created: .python-version
	"$(PYTHON)" -m venv --clear .venv
	touch $@

.venv/has-graphopt: pyproject.toml .venv/created
	$(INSTALL) .
	touch $@

.venv/has-dev: pyproject.toml .venv/created
	$(INSTALL) ".[dev]"
	touch $@ .venv/has-graphopt

.venv/has-bench: .venv/has-dev
	$(INSTALL) ".[bench]"
	$(BIN)/python -m pip install --quiet --no-deps qpth  # it pins NumPy 1, and runs on 2
	touch $@
