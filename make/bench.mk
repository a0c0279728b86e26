.PHONY: bench bench-arrivals bench-scaling

# With ARGS the run is a partial one, so it prints its tables and leaves docs/ alone.
bench: install
	$(BIN)/python -m bench run $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m bench report)

bench-arrivals: install
	$(BIN)/python -m bench arrivals $(PHOTOS) $(ARGS)

bench-scaling: install
	$(BIN)/python -m bench scaling $(ARGS)
