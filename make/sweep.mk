.PHONY: sweep

# Serves a model of each family, and compares it with its library. ARGS chooses by name.
sweep: install
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -m tests.sweep.run $(ARGS)
