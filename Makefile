PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyPI's torch is a CUDA build of several GB. Name an index of CPU builds here to avoid it.
TORCH_INDEX_URL ?=
MANIFESTS := pyproject.toml transformer/pyproject.toml predictor/pyproject.toml

.PHONY: install run test lint format docs protos dist

install: $(VENV)/installed

$(VENV)/installed: $(MANIFESTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(if $(TORCH_INDEX_URL),$(BIN)/pip install --index-url $(TORCH_INDEX_URL) torch torchvision)
	$(BIN)/pip install -e '.[tracing,dev]' -e transformer/ -e 'predictor/[int8,torchserve,transformers]'
	touch $@

run: install
	$(BIN)/pixrelay serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python docs/settings.py

protos:
	protoc -I protos --descriptor_set_out=src/pixrelay/protocol/inference.binpb \
		--pyi_out=src/pixrelay/protocol inference.proto

dist: install
	for project in . transformer predictor; do $(BIN)/python -m build --outdir dist $$project || exit; done

-include make/*.mk
