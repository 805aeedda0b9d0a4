PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

# Only what is imported gets compiled, so it has to be kept for the next process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest docs lock

demo: .venv/base.done  ## Caption the sample photos.
	$(BIN)/cutline caption samples

test: .venv/dev.done  ## Run every check.
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/dev.done
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

docs: .venv/dev.done  ## Regenerate the API reference.
	$(BIN)/python scripts/generate_api_reference.py > docs/api.md

lock: .venv/dev.done  ## Pin the versions that are now in .venv.
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

.venv/base.done: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/dev.done: .venv/base.done
	$(INSTALL) --editable ".[all]" --group dev
	touch $@
