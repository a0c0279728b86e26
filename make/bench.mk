.PHONY: bench bench-duels bench-arrivals bench-scaling

# With ARGS the run is a partial one, so it prints its tables and leaves the docs alone.
bench: install
	$(BIN)/python -m bench run $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m bench report)

bench-duels: install
	$(BIN)/python -m bench duels $(TARGETS) $(ARGS)

bench-arrivals: install
	$(BIN)/python -m bench arrivals $(PHOTOS) $(ARGS)

bench-scaling: install
	$(BIN)/python -m bench scaling $(ARGS)
