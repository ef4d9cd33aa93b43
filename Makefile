# Each target makes its own environment. Choose another with: make test PYTHON=python3.13
PYTHON ?= python3
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
BIN := $(VENV)/bin
# SKIP names a marker whose tests are left out.
SKIPPED := $(if $(SKIP), and not $(SKIP))
# Each worker starts with adjacent files, which share traces, and an idle one takes from the other.
WORKERS := -n 2 --dist worksteal
# Without bytecode, each worker and child process compiles the package and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-environment lint benchmark

demo: $(VENV)/has-package
	$(BIN)/packlab-jax run

test: $(VENV)/has-test
	$(BIN)/pytest -q $(WORKERS) -m 'not long$(SKIPPED)'

test-long: $(VENV)/has-test
	$(BIN)/pytest -q $(WORKERS) -m 'long$(SKIPPED)' tests --doctest-modules packlab_jax

test-environment: $(VENV)/has-test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Options go in ARGS, as in: make benchmark ARGS='--table peers'
benchmark: $(VENV)/has-test .venv-hoomd/is-ready .venv-packlab/is-ready
	$(BIN)/python experiments/benchmarks --hoomd .venv-hoomd/bin/python --packlab .venv-packlab/bin/python $(ARGS)

.venv-hoomd/is-ready:
	micromamba create --yes --prefix ./$(@D) --channel conda-forge 'hoomd=*=cpu*' freud
	touch $@

.venv-packlab/is-ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet PackLab==0.8.15
	touch $@

$(VENV)/has-package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Set PYTHON to Python 3.11 or newer.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-test $(VENV)/has-lint: $(VENV)/has-%: $(VENV)/has-package
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
