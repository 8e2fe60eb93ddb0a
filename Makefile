PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos stopline/v1/generation.proto

.PHONY: install run test lint check check-all stubs constraints

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "stopline needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	@echo "In another terminal:  source $(BIN)/activate && stopline generate \"Count to ten\" --stop five"
	$(BIN)/stopline serve $(ARGS)

test: install
	$(BIN)/python -m pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT \
	  && $(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh \
	  && for stub in $$fresh/stopline/v1/*; do \
	    cmp $$stub protos/stopline/v1/$$(basename $$stub) || { echo "stale stubs: run make stubs"; exit 1; }; done

check: lint test

check-all: check
	$(BIN)/python -m pytest -m slow

stubs: install
	$(PROTOC) --python_out=protos --pyi_out=protos --grpc_python_out=protos

# Pins what is installed now, less the packages that depend on the platform.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | grep -viE '^(nvidia-|cuda-|triton|uv=)' > constraints.txt
