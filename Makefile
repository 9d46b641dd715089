PYTHON ?= python3
BIN := .venv/bin
# On Linux, PyPI's torch brings gigabytes of CUDA libraries. `make TORCH_INDEX=` takes it even where there is no GPU.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

# Compiling every installed module would take minutes. The tests compile those that they import, and must keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-peers lint

demo: .venv/.installed
	$(BIN)/llava-trt demo

test: .venv/.installed-dev lint
	$(BIN)/pytest -q -n 2 --dist loadfile

test-gpu: .venv/.installed-dev
	@$(BIN)/python -m eval.gpu_report

test-peers: .venv/.installed-dev
	$(BIN)/python -m eval.engines.llama_build
	$(BIN)/python -m eval.engines.servers
	$(BIN)/pytest -q -n 2 --dist worksteal -m peers tests

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Their dependencies come with the project's, so an index that cannot be reached is asked only twice.
.venv/.torch: | $(BIN)/python
	@if [ -n "$(TORCH_INDEX)" ] && [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  echo "No GPU: looking for torch's CPU build."; \
	  $(BIN)/pip install --quiet --no-deps --retries 0 --timeout 15 --index-url "$(TORCH_INDEX)" torch torchvision || \
	    echo "It is not to be had, so PyPI's larger build is installed instead."; \
	fi
	touch $@

.venv/.installed: pyproject.toml | .venv/.torch
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/.torch
	$(BIN)/pip install --quiet --no-compile -e '.[dev]'
	touch $@ .venv/.installed
