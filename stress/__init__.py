"""The scenarios behind `make stress`; README.md has their method and figures."""
