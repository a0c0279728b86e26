import re

import pytest
from click.testing import CliRunner

from pixrelay.cli.optimize import optimize
from pixrelay.errors import StartupError
from tests.evaluation import models
from tests.support.requests import png


def quantize(tmp_path, name, *flags):
    arguments = ["--model", f"{models.__file__}:{name}", "--output", tmp_path / "out", *flags]
    arguments += ["--int8", "--calibration", tmp_path]
    return CliRunner().invoke(optimize, [*map(str, arguments)], catch_exceptions=False).output


@pytest.mark.parametrize(
    ("name", "task", "measure"),
    [
        ("Detector", "detection", "boxes that both find"),
        ("Segmenter", "segmentation", "overlap of the masks"),
        ("Embedder", "embedding", "same nearest neighbour"),
        ("Embedder", "raw", "variance between photos"),
        ("OneLogit", "classification", "same top class"),
    ],
)
def test_every_task_is_judged_in_its_own_terms(tmp_path, name, task, measure):
    for seed in range(200):
        models.write_squares(tmp_path / f"{seed}.png", seed)
    (config := tmp_path / ".config.yaml").write_text("box_layout: yolov8" * (task == "detection"))
    report = quantize(tmp_path, name, "--task", task, "--config", config)
    value, low = map(float, re.search(rf"(\S+) \(.*{measure}.*interval (\S+) to", report).groups())
    assert value > 0.9
    assert ("Too few" in report) == (low < 0.9)
    assert (tmp_path / "out/model.xml").exists()


def test_a_detector_that_found_nothing_has_not_been_judged(tmp_path):
    for level in range(8):
        (tmp_path / f"{level}.png").write_bytes(png((level, level, level)))
    (config := tmp_path / ".config.yaml").write_text("box_layout: yolov8")
    with pytest.raises(StartupError, match="can't be judged"):
        quantize(tmp_path, "Detector", "--config", config)
