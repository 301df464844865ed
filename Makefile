PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# A strict editable install links each file, so it is redone when a folder gains or loses one.
PACKAGES := $(shell find checkpoint cli configs convert docs hub olmo_hybrid_ref parity -type d ! -name __pycache__)

.PHONY: install demo test test-quick lint bench constraints

install: $(READY)

$(READY): pyproject.toml constraints.txt $(PACKAGES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' --config-settings editable_mode=strict
	touch $@

demo: $(READY)
	$(BIN)/olmo-hybrid demo

test: $(READY)
	$(BIN)/pytest -q -rs --numprocesses auto --maxprocesses 4

test-quick: $(READY)
	$(BIN)/pytest -q -m quick

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/lint_models.py
	MYPYPATH=$$(echo build/__editable__.*) $(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(SCENARIOS)

constraints: $(READY)
	$(BIN)/python .ci/update_constraints.py
