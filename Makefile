PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.ready
	$(BIN)/steptop demo resnet

test: lint
	$(BIN)/pytest -n 2

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.ready: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[demos,dev,frameworks]'
	touch $@
