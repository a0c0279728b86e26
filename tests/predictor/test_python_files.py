"""Modules as people write them in FILE.py."""

import pytest

from pixrelay.errors import StartupError
from tests.predictor.small_models import load

CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout())

    {}
"""


def written(folder, member):
    (folder / "net.py").write_text(CODE.format(member))
    return load(f"{folder}/net.py:Net", engine="torch", recipe="imagenet")


@pytest.mark.parametrize("labels", [{2: "c", 0: "a", 1: "b"}, {"c": 2, "a": 0, "b": 1}])
def test_labels_in_a_map(tmp_path, labels):
    assert written(tmp_path, f"labels = {labels!r}").info.labels == ("a", "b", "c")


@pytest.mark.parametrize("labels", [{"a", "b", "c"}, "a,b", {1: "a", 2: "b", 3: "c"}])
def test_labels_whose_order_is_in_doubt(tmp_path, labels):
    with pytest.raises(StartupError, match="the module's labels"):
        written(tmp_path, f"labels = {labels!r}")


def test_a_train_method_that_returns_nothing(tmp_path, caplog):
    written(tmp_path, "def train(self, mode=True): super().train(mode)")
    assert "as in training" not in caplog.text
