"""The harness behind `make bench`; README.md has the method."""
