PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-peers lint

demo: .venv/.installed
	$(BIN)/llava-trt demo

test: .venv/.installed-dev lint
	$(BIN)/pytest -q -n 2 --dist loadfile

test-gpu: .venv/.installed-dev
	@$(BIN)/python eval/gpu_report.py

test-peers: .venv/.installed-dev
	$(BIN)/python eval/llama_build.py
	$(BIN)/pytest -q -s -m peers tests/peers

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@ .venv/.installed
