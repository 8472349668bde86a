# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.12

KERNEL := setup.py $(wildcard fnopt/optim/kernel/*)
PYTEST := -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal -q

.PHONY: demo test lint test-newest test-packaging benchmark accelerators

demo: .venv/base
	.venv/bin/fnopt demo

test: lint
	.venv/bin/python $(PYTEST)

lint: .venv/dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# The tests that need no PyTorch, with the newest of every dependency.
test-newest: .venv-newest/test
	.venv-newest/bin/python $(PYTEST)

.venv/base: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

# Development runs on the lowest versions that pyproject.toml declares, so they stay true.
.venv/dev: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv .venv
	sed -nE '/^dependencies/,/^]/s/^ *"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' $< > .venv/lowest.txt
	.venv/bin/pip install --quiet --constraint .venv/lowest.txt --editable '.[dev]'
	touch $@ .venv/base

.venv-newest/test: pyproject.toml $(KERNEL)
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --editable '.[test]'
	touch $@
