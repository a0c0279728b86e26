"""Slow cases that repeat the path of another case. `make test-large` runs them."""

import pytest


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


# For tests of the hop's connections, which v1 and v2 make alike.
HOPS_BY_TRANSPORT = ("grpc-v2", "v2", large("v1"))
