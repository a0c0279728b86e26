"""What is proved when a model loads, and what is done where a trial proves nothing."""

import json
import logging

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from pixrelay import TensorSpec
from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.info import ModelInfo
from pixrelay.settings import ModelSettings
from pixrelay_predictor.analysis.ranked_boxes import are_same_boxes
from pixrelay_predictor.optimize import optimize
from tests.predictor.small_models import PHOTO, Function, load, our_tensor, run

LEVELS = {"size": 32, "mode": "squash", "mean": 0, "std": 1}


def on_images(function, rows=-1):
    return Function(function, [TensorSpec("FP32", [rows, 3, 32, 32])], recipe=LEVELS)


def here(name):
    return f"{__file__}:{name}"


def finds_blue():
    """Like a detector, it finds nothing in noise or in a cup of coffee."""

    def forward(images):
        red, green, blue = images.mean((2, 3), keepdim=True).unbind(1)
        is_blue = (blue - red - green - 0.2).relu() * (0.3 - red).relu() * (red + 0.01).relu()
        return (100 * is_blue * images[:, 0] * images[:, 1].mean(1, keepdim=True)).flatten(1)

    return on_images(forward)


def leaks_between_photos():
    """Its rows affect each other only where they are smooth, which noise never is."""

    def forward(images):
        smoothness = (0.3 - images.diff(dim=3).abs().mean((1, 2, 3))).relu()
        return images.mean((2, 3)) + smoothness[:, None] * smoothness.sum()

    return on_images(forward)


def fills_one_row():
    """As Ultralytics exports with nms=True and dynamic=True, and it finds a box in any photo."""

    def forward(images):
        table = torch.zeros(len(images), 300, 6)
        table[0, 0] = torch.tensor([8.0, 6, 24, 20, 0, 0])
        table[0, 0, 4] = images[0].mean().sigmoid()
        return table

    return on_images(forward)


def fine_detail():
    """Its top row is small beside the others, whose rounding Winograd's transforms mix in."""
    torch.manual_seed(0)
    widen, look = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 3, padding=1, bias=False)
    widen.bias.data[:] = 0
    widen.bias.data[0] = 1e6
    look.weight.data[:, 0] = 0
    look.weight.data[:, 0, 0, 0] = 1
    layers = nn.Sequential(widen, look)
    module = on_images(lambda x: layers(x)[:, :, 0].flatten(1), rows=1)
    module.layers = layers
    return module


def overflows():
    dense = nn.Linear(32, 4)
    dense.weight.data[:] = 1e4
    module = on_images(lambda x: dense(x).flatten(1))
    module.dense = dense
    return module


def test_a_trial_that_finds_nothing_gets_the_cautious_choices(caplog):
    with caplog.at_level(logging.INFO):
        info = load(here("finds_blue")).info
    assert (info.platform, info.max_batch_size) == ("torch", 1)
    assert caplog.text.count("trial_photo") == 2


def test_the_users_photo_proves_what_ours_can_not(tmp_path):
    pixels = np.array(Image.open(PHOTO)) // 4
    pixels[..., 2] = 255
    Image.fromarray(pixels).save(tmp_path / "blue.webp")
    (config := tmp_path / "config.yaml").write_text("trial_photo: blue.webp")
    info = load(here("finds_blue"), config=config).info
    assert (info.platform, info.max_batch_size) == ("openvino", 8)


def test_a_trial_photo_must_be_an_image(tmp_path):
    (config := tmp_path / "config.yaml").write_text("trial_photo: config.yaml")
    with pytest.raises(StartupError, match=r"trial_photo .*config\.yaml: "):
        load(here("finds_blue"), config=config)


def test_rows_that_mix_only_on_photos_are_not_batched():
    assert load(here("leaks_between_photos"), engine="torch").info.max_batch_size == 0


def test_a_detector_that_fills_one_row_is_run_row_by_row(tmp_path):
    (config := tmp_path / "config.yaml").write_text("box_layout: yolov10")
    assert load(here("fills_one_row"), config=config, engine="torch").info.max_batch_size == 1


@pytest.mark.parametrize(
    ("rows", "change", "is_same"),
    [
        ([1, 0, 2, 3], 0, True),
        ([0, 1, 2, 4], 0, True),  # another of the tied boxes made the cut
        ([0, 0, 2, 3], 0, False),
        ([1, 0, 2, 3], [1, 0, 0, 0, 0, 0], False),
        ([1, 0, 2, 3], [0, 0, 0, 0, 0.01, 0], False),
        ([1, 0, 2, 3], [0, 0, 0, 0, 0, 1], False),
    ],
)
def test_only_boxes_with_equal_scores_may_change_places(rows, change, is_same):
    scores = 0.9, 0.9, 0.5, 0.1, 0.1
    table = np.float32([[x, x, x + 9, x + 9, score, 0] for x, score in enumerate(scores)])
    info = ModelInfo("m", "detection", recipe=Recipe(**LEVELS), box_layout="yolov10")
    got, expected = {"y": table[None, rows] + np.float32(change)}, {"y": table[None, :4]}
    assert are_same_boxes(got, expected, {"x": np.zeros((1, 3, 32, 32))}, info) == is_same


def test_a_rewrite_that_changes_the_answers_is_left_out():
    model = load(here("fine_detail"))
    conversion = model.artifact.conversion
    assert (conversion.possible_rewrites(), conversion.rewrites) == (("winograd",), ())
    (got,) = run(model, photo := our_tensor(model.info.recipe)).values()
    with torch.no_grad():
        np.testing.assert_allclose(got, fine_detail()(torch.from_numpy(photo)), atol=1e-4)


def test_an_overflow_in_fewer_bits_is_refused():
    with pytest.raises(StartupError, match=r"in FP16, .* overflows"):
        load(here("overflows"), engine="torch", precision="FP16")


@pytest.mark.parametrize("made_as", ["embedding", "raw"])
def test_a_folder_serves_the_graph_that_was_proved(tmp_path, made_as):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(
        hub := tmp_path / "hub"
    )
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(hub)
    optimize(ModelSettings(model=(str(hub),), task=made_as), folder := tmp_path / "folder", None, 0)
    stored = json.loads((folder / "pixrelay.json").read_text())["graph"]
    assert len(stored["outputs"]) == {"embedding": 1, "raw": 2}[made_as]
    assert stored["rewrites"] is not None

    (config := tmp_path / "config.yaml").write_text("outputs: [{name: pooler_output}]")
    model = load(folder, config=config)
    assert model.artifact.conversion.rewrites == ("class_token",)
    (got,) = run(model, photo := our_tensor(model.info.recipe)).values()
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(hub)(torch.from_numpy(photo)).pooler_output
    np.testing.assert_allclose(got, theirs, atol=1e-4)
