"""Fixtures for tests that read a store in their own process."""

import os
import threading

import pytest

import pixrelay.stores


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    """Clears a developer's own credentials, and gives a function that sets the test's."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "S3_", "STORAGE_URI")):
            monkeypatch.delenv(name)
    return lambda values: [monkeypatch.setenv(name, str(v)) for name, v in values.items()]


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each wait for a store. They pass at once."""
    waited = []

    class Instant(threading.Event):
        def wait(self, timeout):
            waited.append(timeout)

    monkeypatch.setattr(pixrelay.stores, "Event", Instant)
    monkeypatch.setattr(pixrelay.stores, "monotonic", lambda: sum(waited))
    monkeypatch.setattr("pixrelay.stores.remote._RETRIES", {"max_retries": 0})  # obstore's own
    return waited
