PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: quickstart test test-slow lint ptx

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that a target installs only what it needs, and only once.
.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

quickstart: $(VENV)/examples.installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/test.installed
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: $(VENV)/test.installed
	$(PYTEST) -m slow

ptx: $(VENV)/ptx.installed
	$(BIN)/python -m jboost.kernels.cuda.generate_ptx

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy jboost objectives
	$(BIN)/lint-imports
