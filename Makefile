# Each target installs what it needs into $(VENV). To try another torch:
#   make test VENV=.venv-2.11 PINS=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
PINS ?= --constraint constraints.txt
JOBS ?= auto
BIN := $(VENV)/bin

# pip compiles no bytecode, which takes it minutes, so Python has to keep what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench test-gpu bench-gpu

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-demo
	$(BIN)/python -m bench $(ARGS)

test-gpu: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n $(JOBS) --maxprocesses 8 --device cuda tests/test_table.py tests/test_cuda.py

bench-gpu: $(VENV)/has-demo
	$(BIN)/python -m bench adamw --device cuda --models gpt2 lora gpt-1b --seconds 2 $(ARGS)

$(VENV)/has-demo $(VENV)/has-dev: $(VENV)/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(PINS) --editable ".[$*]"
	touch $@
