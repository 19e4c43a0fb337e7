PYTHON ?= python3
BIN := .venv/bin
LOWEST := build/lowest

.PHONY: demo sample generate quick test lint lowest newest libraries

demo: .venv/.runtime libraries
	$(BIN)/ldpaudit demo --out reports/demo

sample: .venv/.runtime libraries
	sh scripts/sample-report.sh $(BIN)

generate: .venv/.dev
	$(BIN)/python -m scripts.generate

quick: .venv/.dev libraries
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m quick

test: .venv/.dev libraries
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal --require-extras

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# openpyxl only writes the workbook to be read.
lowest: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[catboost,dask,mlflow,onnx,xgboost]' 'openpyxl>=3.1'
	@sh scripts/system-libraries.sh $(LOWEST)/bin/python
	$(LOWEST)/bin/python scripts/small_audits.py

newest: $(BIN)/uv
	sh scripts/newest.sh $(BIN)/uv $(PYTHON_VERSION)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'uv>=0.8'

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ldpaudit needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@ .venv/.runtime

libraries:
	@sh scripts/system-libraries.sh $(BIN)/python
