PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PyPI's torch is a CUDA build of several GB. Name an index of CPU builds here to avoid it.
TORCH_INDEX_URL ?=
MANIFESTS := pyproject.toml transformer/pyproject.toml predictor/pyproject.toml
SERVING := '.[bulk,coco,tracing]' ./transformer './predictor[torchserve,transformers]'
LOCK := requirements-lock.txt
TORCH_LOCK := requirements-torch.txt
PIP_INSTALL := $(BIN)/pip install -c $(LOCK) --build-constraint $(LOCK)
# A file's tests stay together, as they share its services. Each worker needs about 3 GB.
PARALLEL ?= -n auto --maxprocesses 4 --dist loadfile

.PHONY: install install-serving run test test-large test-quick lint format docs protos dist

install: $(VENV)/installed
install-serving: $(VENV)/serving

$(VENV)/installed: $(VENV)/serving
	@echo "Installing the test and lint tools."
	$(PIP_INSTALL) -e '.[dev]'
	touch $@

# A torch that the environment already has is kept, whichever build it is.
$(VENV)/serving: $(MANIFESTS) $(LOCK) $(TORCH_LOCK)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "$(VENV) was made by $$($(BIN)/python -V), and pixrelay needs 3.11 or later." \
			"Delete $(VENV), then name a newer one: make install PYTHON=python3.12"; exit 1; }
	$(BIN)/pip install --quiet --upgrade -c $(LOCK) pip
	@echo "Step 1 of 2: installing PyTorch into $(VENV)."
	$(BIN)/python -c 'import torch, torchvision' 2>/dev/null || \
		$(BIN)/pip install --no-deps $(if $(TORCH_INDEX_URL),--index-url $(TORCH_INDEX_URL)) -r $(TORCH_LOCK)
	@echo "Step 2 of 2: installing pixrelay and its libraries. The first time, this takes some minutes."
	$(PIP_INSTALL) $(addprefix -e ,$(SERVING))
	touch $@

run: install-serving
	$(BIN)/pixrelay serve $(ARGS)

test: install
	$(BIN)/pytest $(PARALLEL) -m 'not large' $(ARGS)

# Published models such as DETR, DINOv2 and ViT, against their own libraries, and further slow cases.
test-large: install
	$(BIN)/pytest $(PARALLEL) -m large $(ARGS)

# The codecs, the imaging and the data plane, without starting a service.
test-quick: install
	$(BIN)/pytest $(PARALLEL) -m 'not services' tests/protocol tests/imaging tests/serving $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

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
