.PHONY: stress

# ARGS names scenarios; with none, all of them run.
stress: install
	$(BIN)/python -m stress $(ARGS)
