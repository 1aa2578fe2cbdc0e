PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-hub test-newest lint bench gpu

demo: .venv/installed
	$(BIN)/zoo fit --config tiny_gpt.yaml

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow and not hub and not harness'

# Adds the tests that start clusters, compile, train several runs or sweep the gallery.
test-all: test
	$(BIN)/pytest -n 2 --dist worksteal -m 'slow and not hub and not harness'

# This goes last: the eval extra slows the start of every process, and so of the other tests.
test-hub: .venv/installed-dev
	$(BIN)/pip install --quiet -c constraints.txt -e '.[eval,bench]'
	$(BIN)/pytest -m 'hub or harness'

# Both tiers on the newest versions that pyproject.toml allows, in a venv of their own. torch's takes several GB.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager -e '.[dev]'
	.venv-newest/bin/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is the path of Tiny Shakespeare; docs/performance.md says where to get it.
bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(DATA)

# On a machine with a GPU: its tests, benchmarks and a profile, in under ten minutes.
gpu: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_session runs/gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch .venv/installed $@
