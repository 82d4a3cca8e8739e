PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-browser test-fleet test-live bench

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(VENV)/.base
	@$(BIN)/quoral run examples/panel.py --input '{"cv": "Eight years of Python. Led a team of four."}'

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_import_cycles.py src
	$(BIN)/pytest -m pyright

test-browser: $(VENV)/.dev
	$(BIN)/pytest -m browser

test-fleet: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" scripts/test-fleet

test-live: $(VENV)/.dev
	scripts/install-live
	$(BIN)/pytest -m live

.venv-bench/.ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --requirement benchmarks/requirements.txt --editable '.[postgres,studio]'
	touch $@

bench: .venv-bench/.ready
	.venv-bench/bin/python -m compileall -q src
	.venv-bench/bin/python -m benchmarks.compare
