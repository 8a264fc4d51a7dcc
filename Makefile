PYTHON ?= python3
BIN := .venv/bin
# For two cores: a third of the tests' time goes on waiting.
WORKERS ?= 3

.PHONY: demo test test-fast lint

demo: .venv/.ready
	$(BIN)/steptop demo resnet

test: lint
	$(BIN)/pytest -n $(WORKERS) --dist worksteal

# The tests that start neither a process nor the app, and import no torch.
test-fast: .venv/.ready
	$(BIN)/pytest --fast -q -n 2 --dist worksteal

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Accuracy and cost on a GPU, and the tests that need one. Without one, a small rehearsal.
.PHONY: measure-gpu
measure-gpu: .venv/.ready
	$(BIN)/pytest -rs tests/tracer/test_real_devices.py tests/collector/test_nvml.py; tests=$$?; \
	$(BIN)/python benchmarks/device.py && exit $$tests

.venv/.ready: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[demos,dev,frameworks]'
	touch $@

# The agent's tests in an environment of their own, for example:
#   make test-agent PYTHON=python3.10 TORCH='torch==2.3.1 numpy<2'
TORCH ?= torch numpy
AGENT_VENV ?= .venv-$(notdir $(PYTHON))

.PHONY: test-agent
test-agent:
	test -d $(AGENT_VENV) || $(PYTHON) -m venv $(AGENT_VENV)
	$(AGENT_VENV)/bin/pip install --quiet $(patsubst %,'%',$(TORCH)) hypothesis pytest pytest-timeout --editable .
	$(AGENT_VENV)/bin/pytest tests/tracer tests/assembly
