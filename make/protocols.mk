FUZZ_SECONDS ?= 600

.PHONY: kserve-venv references-venv fuzz

# tests/interop runs KServe, whose protobuf messages clash with tritonclient's in one process.
test: kserve-venv

kserve-venv: install
	$(BIN)/python -m bench.venvs kserve

test-large: references-venv

references-venv: install
	$(BIN)/python -m bench.venvs references

fuzz: install
	$(BIN)/pip install --quiet atheris
	nice -n 19 $(BIN)/python -m fuzz build/fuzz -max_total_time=$(FUZZ_SECONDS)
