"""The scenarios behind `make stress`; docs/operating.md has their method and figures."""
