# Each target first brings .venv up to date. docs/install.md describes the variables.
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
TORCH ?= auto

BIN := .venv/bin
CHECK_PYTHON := import sys; sys.version_info >= (3, 11) or sys.exit( \
	"Redshard needs Python 3.11 or newer, but %s is %s. Delete .venv if it exists, then \
	name a newer one: make PYTHON=python3.12" % (sys.executable, sys.version.split()[0]))

.PHONY: serve test lint pins env env-dev

serve: env
	exec $(BIN)/redshard serve "$(MODEL)" $(ARGS)

test: env-dev
	$(BIN)/pytest $(ARGS)

lint: env-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins: env-dev
	$(BIN)/python deploy/image/pins.py > deploy/image/requirements.txt

env env-dev:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -c '$(CHECK_PYTHON)'
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@PYTHONPATH=server $(BIN)/python deploy/environment.py --torch $(TORCH) \
		$(if $(filter env-dev,$@),--dev)
