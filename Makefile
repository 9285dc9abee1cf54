PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LOWEST ?= .venv-lowest
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
QUICK := not (slow or interpreted or compiled_for_gpus)
OLD_TRITON := $(VENV)/triton-3.6

.PHONY: demo docs test test-slow test-kernels test-kernels-lowest test-gpu test-lowest lint bench

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

docs: $(INSTALLED)-dev
	$(BIN)/mkdocs build --strict

test: lint
	$(PYTEST) -m "$(QUICK)"

test-slow: $(INSTALLED)-dev
	$(PYTEST) -m slow

test-kernels: $(INSTALLED)-dev
	TRITON_INTERPRET=1 $(PYTEST) -m interpreted
	$(PYTEST) -m compiled_for_gpus

test-kernels-lowest: $(OLD_TRITON)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(MAKE) test-kernels

test-gpu: $(INSTALLED)-dev
	$(BIN)/python -m tests.gpu_report

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -q -n 2 --dist worksteal -m "$(QUICK)"

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/pip install --quiet --no-deps aihwkit-lightning # It would replace torch.
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(INSTALLED)-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable ".[dev]"
	touch $@ $(INSTALLED)

$(OLD_TRITON): | $(BIN)/python
	$(BIN)/pip install --no-deps --target $@ "triton==3.6.*"

$(LOWEST)/.installed: pyproject.toml tests/lowest_versions.py
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python tests/lowest_versions.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/pip install --requirement $(LOWEST)/requirements.txt --editable .
	touch $@
