PYTHON ?= python3
BIN = .venv/bin
# Tests run one process to a core, where more BLAS threads only get in each other's way.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_OPTIONS)

NEWEST_TESTS = $(wildcard tests/test_io_*.py) $(patsubst %,tests/test_%.py,disk_cache jax_internals user_code)

.PHONY: demo test lint newest examples notebooks docs validation

demo: .venv/.diffho
	$(BIN)/python -m experiments.demo

test: .venv/.dev
	$(PYTEST) --quick-compile

# What new releases break first: the file readers, the disk cache and JAX's internals.
newest: BIN = .venv-newest/bin
newest:
	.ci/install-newest
	$(PYTEST) --quick-compile -m "not slow or newest" $(NEWEST_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --keep-going docs build/docs

validation: .venv/.dev
	$(PYTEST) -m validation

# The manual's examples, an installed wheel, and all the tests that are too slow for `make test`.
# Photon transport and long solves are far slower unoptimised, and the reference values are
# compiled just as for users.
examples: .venv/.dev
	$(PYTEST) -m "" tests/test_reference_values.py
	$(PYTEST) --legacy-emitters -m "transport or long_solve"
	$(PYTEST) --quick-compile -m "slow and not (transport or long_solve)" -k "not test_notebooks" \
		--ignore tests/test_reference_values.py

notebooks: .venv/.dev
	$(PYTEST) -m slow -k test_notebooks

.venv/.diffho: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.diffho
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
