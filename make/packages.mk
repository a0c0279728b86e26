.PHONY: packages

# Builds the three packages, installs them outside the checkout, and serves a photo with them.
packages: install
	$(BIN)/pytest tests/packages/check_install.py $(ARGS)
