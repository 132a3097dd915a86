# Each target sets up what it needs in $(VENV), with the newest release of each library.
PYTHON ?= python3
VENV ?= .venv
TESTS ?= tests
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test lint

demo: $(VENV)/product
	$(BIN)/minigrad demo

# The second run sends CPU tensors through the real kernels, in Triton's interpreter.
test: $(VENV)/tools
	$(PYTEST) $(TESTS)
	TRITON_INTERPRET=1 $(PYTEST) -m kernels $(TESTS)

lint: $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(VENV)/product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/tools: $(VENV)/product
	$(INSTALL) '.[dev]'
	touch $@
