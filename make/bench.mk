.PHONY: bench

# With ARGS the run is a partial one, so it prints its tables and leaves docs/ alone.
bench: install
	$(BIN)/python -m bench run $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m bench report)
