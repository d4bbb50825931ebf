PYTHON ?= python3
INSTALL = .venv/bin/pip install --quiet --constraint constraints.txt --editable

.PHONY: serve test lint

serve: .venv/installed
	.venv/bin/sidegate serve

test: .venv/installed-dev
	.venv/bin/pytest --numprocesses=2

lint: .venv/installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@
