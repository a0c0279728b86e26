import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from pixrelay.cli.optimize import optimize
from pixrelay.errors import StartupError
from tests.predictor.fresh_process import load_afresh
from tests.predictor.small_models import contract, here, huge_token, load, run

# Written by the first release. Never write it again: every later release must still open it.
VERSION_1 = Path(__file__).with_name("optimized_v1")
GREEN = np.tile(np.float32([0.1, 0.8, 0.3]).reshape(1, 3, 1, 1), (2, 1, 8, 8))


def pixrelay_optimize(name, output, *more):
    arguments = ["--model", here(name), "--output", output, *more]
    result = CliRunner().invoke(optimize, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "nested").mkdir()
    random = np.random.default_rng(0)
    for index in range(12):
        pixels = random.integers(0, 100, (16, 16, 3), np.uint8)
        pixels[..., index % 3] += 150
        Image.fromarray(pixels).save(folder / "nested" / f"{index}.png")
    shutil.copy(folder / "nested" / "0.png", folder / "copy.png")
    (folder / "notes.txt").write_text("no photo")
    return folder


def test_a_version_1_folder_is_served_where_torch_is_absent(tmp_path):
    absent = ["torch", "torchvision", "timm", "huggingface_hub", "safetensors", "nncf"]
    loaded = load_afresh(VERSION_1, tmp_path, absent)
    assert loaded["labels"] == ["red", "green", "blue"]
    np.testing.assert_allclose(loaded["output"], [[1, 1, 1]])


def test_a_folder_carries_the_settings_and_imports_no_torch(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("rot\ngrün\nblau\n")
    settings = ["--labels", labels, "--task", "raw", "--model-name", "farbe"]
    pixrelay_optimize("colour", tmp_path / "made", *settings)
    labels.unlink()
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    model = load(moved)
    info = model.info
    assert (info.name, info.labels[1], info.task) == ("farbe", "grün", "raw")
    assert (info.recipe.mode, contract(info.outputs)) == ("squash", {"output-0": "FP32 [-1, 3]"})
    np.testing.assert_allclose(run(model, GREEN)["output-0"], GREEN[..., 0, 0], atol=1e-6)
    assert load(moved, task="classification").info.task == "classification"
    assert "torch" not in load_afresh(moved, tmp_path)["modules"]


def test_int8_is_judged_on_other_photos_than_it_was_calibrated_on(tmp_path, photos):
    report = pixrelay_optimize("colour", tmp_path, "--int8", "--calibration", photos)
    assert "Calibrated on 6 photos, and held out 6" in report
    assert "Agreement with FP32: 1.000 (share with the same top class)" in report
    assert "Too few photos to decide" in report
    assert "Skipped 1 files" in report
    assert "Speed-up" in report
    model = load(tmp_path)
    assert model.info.platform == "openvino_int8"
    assert 1e-5 < np.abs(run(model, GREEN)["output-0"] - GREEN[..., 0, 0]).max() < 0.02


def test_a_layer_that_meets_a_huge_token_is_found_and_spared(tmp_path, photos):
    flags = ["--int8", "--calibration", photos, "--task", "raw"]
    report = pixrelay_optimize("huge_token", tmp_path, *flags)
    assert re.search(r"INT8 for 100%.*agrees too little", report)
    expected = huge_token()(torch.tensor(GREEN)).detach()
    np.testing.assert_allclose(run(load(tmp_path), GREEN)["output-0"], expected, atol=0.02)


def test_int8_below_the_floor_writes_nothing(tmp_path, photos):
    int8 = ["--int8", "--calibration", photos, "--min-agreement", 1, "--recipe", "imagenet"]
    with pytest.raises(StartupError, match="agrees too little"):
        pixrelay_optimize("convnet", tmp_path / "out", *int8)
    assert not (tmp_path / "out").exists()


def test_calibration_needs_an_image_model(tmp_path, photos):
    with pytest.raises(StartupError, match="one image input"):
        pixrelay_optimize("tabular", tmp_path, "--int8", "--calibration", photos)


def test_int8_needs_photos(tmp_path):
    result = CliRunner().invoke(optimize, ["--output", str(tmp_path), "--int8"])
    assert (result.exit_code, "needs --calibration" in result.output) == (2, True)


def test_only_its_own_folder_is_written_over(tmp_path):
    (tmp_path / "model.bin").write_text("precious")
    with pytest.raises(StartupError, match="did not write it"):
        pixrelay_optimize("tabular", tmp_path)
    assert (tmp_path / "model.bin").read_text() == "precious"
    own = shutil.copytree(VERSION_1, tmp_path / "own")
    serving = load(own)
    pixrelay_optimize("tabular", own)
    assert contract(load(own).info.inputs) == {"input-0": "FP32 [-1, 4]"}
    np.testing.assert_allclose(run(serving, GREEN)["output-0"], GREEN[..., 0, 0], atol=1e-6)


def test_a_folder_that_cannot_be_served_is_explained(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "folder")
    with pytest.raises(StartupError, match="runs on OpenVINO"):
        load(folder, engine="torch")
    (tmp_path / "config.yaml").write_text("recipe: {size: 16}")
    with pytest.raises(StartupError, match=r"made for exactly FP32 \[-1, 3, 8, 8\]"):
        load(folder, config=tmp_path / "config.yaml")
    (folder / "model.bin").write_bytes(b"")
    with pytest.raises(StartupError, match=r"damaged.*model\.bin does not match"):
        load(folder)
    (folder / "pixrelay.json").write_text(json.dumps({"version": 4}))
    with pytest.raises(
        StartupError, match="format version 4, and this release reads 1 to 3; upgrade"
    ):
        load(folder)
