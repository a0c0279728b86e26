import pytest

from pixrelay_predictor.loading import subprocess
from tests.predictor import warm_children


@pytest.fixture
def quick_children(monkeypatch):
    monkeypatch.setattr(subprocess, "start", warm_children.starter("forkserver"))
