PYTHON ?= python3
VENV ?= .venv
# CUDA 13 needs driver 580 or later. Without a driver, NVRTC can still compile the kernels.
CUDA ?= $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo cu12 || echo cu13)
BIN := $(VENV)/bin

.PHONY: run test quick lint

# Without a GPU, a real kernel is also verified on the emulator.
run: $(VENV)/installed-$(CUDA)
	@if $(BIN)/gemmery info --json | grep -q '"GPU": "none'; then \
	  set -ex; \
	  $(BIN)/gemmery profile 1024x1024x1024; \
	  $(BIN)/gemmery profile 512x512x512 --device emulator; \
	else \
	  set -ex; \
	  $(BIN)/gemmery profile 4096x4096x4096 --layout all; \
	fi

test: $(VENV)/installed-$(CUDA)-test
	$(BIN)/pytest -n auto --maxprocesses 12 $(TESTS)

# The host's back end, without the comparisons and programs that compile for long.
quick:
	$(MAKE) test TESTS="-k 'cpu and not (emulator or against or examples or bench_programs)'"

lint: $(VENV)/installed-$(CUDA)-test-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_names.py

# The name of the stamp lists the extras.
$(VENV)/installed-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$$(echo $* | tr - ,)]"
	touch $@
