UV ?= $(BIN)/uv
# Each build of torch brings its own GPU libraries, or none.
GPU_LIBRARIES := ^(nvidia-|cuda-|triton==)
# The systems for which `make check-wheels` resolves, as PLATFORM:PYTHON.
WHEEL_TARGETS := aarch64-manylinux_2_35:3.11 aarch64-manylinux_2_35:3.14 x86_64-manylinux_2_35:3.14

.PHONY: lock check-wheels test-newest test-oldest

# Moves every package to the newest release that the ranges admit.
lock:
	mkdir -p build
	{ printf -- '-e %s\n' $(SERVING) '.[dev]'; echo pip; } | $(UV) pip compile - --quiet --universal \
		--python-version 3.11 --no-header --no-annotate > build/lock.txt
	{ echo '# Written by `make lock`.'; grep -E '^torch(vision)?==' build/lock.txt; } > $(TORCH_LOCK)
	{ echo '# Written by `make lock`.'; \
		grep -vE -e '^-e |^torch(vision)?==' -e '$(GPU_LIBRARIES)' build/lock.txt; } > $(LOCK)

check-wheels: install
	for target in $(WHEEL_TARGETS); do \
		printf -- '-e %s\n' $(SERVING) | $(UV) pip compile - --quiet --only-binary :all: \
			-c $(LOCK) -c $(TORCH_LOCK) --python-platform $${target%:*} --python-version $${target#*:} \
			> /dev/null && echo "$$target resolves from wheels" || exit; done

# The tests, without the lock, at either end of the ranges. The services get an environment of
# their own, because the test tools need newer versions of some packages.
test-newest: RESOLUTION := highest
test-oldest: RESOLUTION := lowest-direct
test-newest test-oldest: test-%: install kserve-venv
	for venv in .venv-$* .venv-$*-tools; do \
		$(UV) venv --quiet --clear --seed --python $(BIN)/python $$venv && \
		$(UV) pip install --quiet --python $$venv --resolution $(RESOLUTION) $(addprefix -e ,$(SERVING)) \
		|| exit; done
	$(UV) pip install --quiet --python .venv-$*-tools -e '.[dev]'
	PIXRELAY_TEST_PYTHON=$(CURDIR)/.venv-$*/bin/python .venv-$*-tools/bin/pytest $(PARALLEL) $(ARGS)
