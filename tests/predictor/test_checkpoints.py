"""Checkpoints as trainers write them."""

import argparse
import collections
import datetime
import os
import pathlib
import pickle
import re

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.models import detection

from pixrelay.errors import StartupError
from pixrelay.resolver.decisions import decisions
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.specs import model_specs
from tests.predictor.small_models import convnet, here, load, publish, run

TRAINED, OTHER = convnet(seed=1), convnet(seed=2)
STATE, EMA = TRAINED.state_dict(), OTHER.state_dict()
OPTIMIZER = torch.optim.Adam(TRAINED.parameters()).state_dict()


class Attributes(dict):
    pass


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def agrees(model, module):
    images = torch.randn(1, *model.info.recipe.shape)
    expected = module.eval()(images).detach()
    np.testing.assert_allclose(run(model, images.numpy())["output-0"], expected, atol=1e-5)


@pytest.fixture
def loaded(tmp_path):
    def save_and_load(content, spec=None, saving=None, **settings):
        torch.save(content, tmp_path / "last.ckpt", **saving or {})
        settings = {"engine": "torch", "weights": tmp_path / "last.ckpt", **settings}
        return load(spec or here("convnet"), **({} if spec else {"recipe": "imagenet"}) | settings)

    return save_and_load


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, output=pathlib.Path("runs")),
    "metric": np.float64(0.9),
    "history": np.arange(3),
    "when": datetime.datetime(2020, 1, 1),
    "counts": collections.defaultdict(list, a=[1]),
    "seen": {1, 2},
    "loss": torch.nn.CrossEntropyLoss(torch.ones(3)),
    "optimizer": OPTIMIZER,
}


@pytest.mark.parametrize(
    "saving", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}]
)
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_other_objects_beside_the_weights(loaded, saving):
    agrees(loaded(Attributes(state_dict=STATE, **EXTRAS), saving=saving), TRAINED)


@pytest.mark.parametrize("saving", [{}, {"_use_new_zipfile_serialization": False}])
def test_none_of_its_code_runs(loaded, tmp_path, saving):
    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    makes_a_folder = Calls(os.mkdir, (str(tmp_path / "ran"),))
    objects = [
        makes_a_folder,
        Calls(exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)),
        Calls(pickle.loads, (pickle.dumps(makes_a_folder),)),
        Calls(torch.save, (1, str(tmp_path / "ran"))),
    ]
    agrees(loaded({"model": STATE, "hooks": objects}, saving=saving), TRAINED)
    (tmp_path / "bare.pth").write_bytes(pickle.dumps(makes_a_folder, 2))
    with pytest.raises(StartupError, match=r"bare\.pth"):
        load(here("convnet"), weights=tmp_path / "bare.pth")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_holds_itself(loaded):
    content = {"model": STATE}
    content["again"] = content
    with pytest.raises(StartupError, match="no end"):
        loaded(content)


@pytest.mark.parametrize(
    "content",
    [
        {"net": STATE, "acc": 0.9, "best": torch.tensor(1.0)},
        {"state_dict": under("backbone.", STATE) | {"criterion.weight": torch.ones(3)}},
        {"state_dict": under("net._orig_mod.module.", STATE)},
        {"state": {"model": under("module.", STATE)}},
        {key.replace("0.", "0.module."): value for key, value in STATE.items()},
        [STATE, OPTIMIZER],
        {"student": STATE, "teacher": {key: value[:1] for key, value in EMA.items()}},
        {"ema": EMA, "net": STATE},
        {"model_ema": under("module.", EMA) | {"n_averaged": torch.tensor(9)}, "model": STATE},
        {"best": EMA, "model_state_dict": STATE},
    ],
)
def test_the_weights_are_found(loaded, content):
    agrees(loaded(content), TRAINED)


def test_an_average_is_named_and_can_be_chosen(loaded, tmp_path):
    content = {"state_dict": STATE, "state_dict_ema": under("module.", EMA)}
    (line,) = [str(d) for d in decisions(loaded(content).info) if d.subject == "weights"]
    assert re.search("state_dict in last.ckpt.*state_dict_ema.*--weights-key", line)
    agrees(loaded(content, weights_key="state_dict_ema"), OTHER)
    with pytest.raises(StartupError, match=r"has no 'ema'; try state_dict, state_dict_ema\.module"):
        loaded(content, weights_key="ema")


def test_the_cache_keeps_each_key_apart(loaded, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path)
    modules = {key: timm.create_model("test_resnet") for key in "ab"}
    content = {key: module.state_dict() for key, module in modules.items()}
    for key, module in modules.items():
        agrees(
            loaded(content, tmp_path, engine="auto", cache_dir=tmp_path, weights_key=key), module
        )


def test_two_that_fit_need_the_key(loaded):
    content = {"state_dict": under("student.", STATE) | under("teacher.", EMA)}
    with pytest.raises(
        StartupError, match=r"state_dict.student, state_dict.teacher.*--weights-key"
    ):
        loaded(content)
    agrees(loaded(content, weights_key="state_dict.teacher"), OTHER)


def test_a_head_beside_the_model_is_not_dropped_in_silence(loaded):
    content = {"state_dict": under("backbone.", STATE) | {"head.weight": torch.ones(2, 3)}}
    with pytest.raises(StartupError, match=r"head.weight.*--weights-key state_dict.backbone"):
        loaded(content)
    agrees(loaded(content, weights_key="state_dict.backbone"), TRAINED)


@pytest.mark.parametrize(
    "beside",
    [
        {"head.weight": torch.ones(2, 3)},
        {"head.weight_v": torch.ones(2, 3)},
        {"head.parametrizations.weight.original1": torch.ones(2, 3)},
        {"temperature": torch.ones(1)},
    ],
)
def test_nor_is_one_that_is_further_away_or_of_another_kind(loaded, beside):
    with pytest.raises(StartupError, match=f"beside it {next(iter(beside))}, which"):
        loaded({"state_dict": under("encoder.model.", STATE) | beside})


def test_three_means_are_no_head_for_three_classes(loaded):
    model = loaded(under("net.", STATE) | {"mean": torch.ones(1, 3, 1, 1)})
    assert "mean beside it is left out" in model.info.origins["weights_key"]


@pytest.mark.parametrize(
    "beside",
    [
        {"normalize.mean": torch.full((3, 1, 1), 0.5), "normalize.std": torch.full((3, 1, 1), 0.5)},
        {"hyper_parameters": {"pixel_mean": [0.5] * 3, "pixel_std": (0.5,) * 3}},
    ],
)
def test_levels_beside_the_model_are_not_left_out(loaded, beside):
    module = torchvision.models.squeezenet1_1(num_classes=3)
    content, spec = under("net.", module.state_dict()) | beside, "torchvision:squeezenet1_1"
    for recipe in (None, "{size: 64}"):
        with pytest.raises(StartupError, match=r"mean \[0.5, 0.5, 0.5\] and .*std \[0.5"):
            loaded(content, spec, recipe=recipe)
    agrees(loaded(content, spec, recipe="{size: 64, mean: 0.5, std: 0.5}"), module)


def test_the_recipes_own_levels_beside_it_change_nothing(loaded):
    module = torchvision.models.squeezenet1_1(num_classes=3)
    content = {"model": module.state_dict(), "mean": [0.485, 0.456, 0.406], "loss_std": [3.0]}
    agrees(loaded(content, "torchvision:squeezenet1_1"), module)


def test_a_file_is_torchvisions_own_by_its_hash_and_never_by_its_name(tmp_path, monkeypatch):
    weights, build = (
        torchvision.models.SqueezeNet1_1_Weights.DEFAULT,
        torchvision.models.squeezenet1_1,
    )
    state = build().state_dict()
    state["classifier.1.bias"][:3] = 1000  # It can't recognise the sample photo.
    file = publish(state, weights, tmp_path, monkeypatch)
    renamed = file.rename(tmp_path / "renamed.pth")
    torch.save(state | {"features.0.bias": torch.ones(64)}, file)

    def labels(file):
        (spec,) = model_specs(ModelSettings(model=("torchvision:squeezenet1_1",), weights=file))
        return format_of(spec.location).load_module(spec, "cpu").facts.labels

    assert (labels(renamed)[967], labels(file)) == ("espresso", None)


@pytest.mark.large
def test_torchvisions_older_weights_have_their_own_recipe(tmp_path, monkeypatch):
    older = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V1
    file = publish(torchvision.models.mobilenet_v2().state_dict(), older, tmp_path, monkeypatch)
    info = load("torchvision:mobilenet_v2", weights=file, engine="torch").info
    assert [info.recipe.resize] == older.transforms().resize_size != [232]
    assert info.labels[967] == "espresso"


@pytest.mark.large
def test_the_epsilon_of_a_detectors_batch_norms(tmp_path, monkeypatch):
    """torchvision builds the reference itself, from its cache, which holds seeded weights."""
    name, weights = "retinanet_resnet50_fpn", detection.RetinaNet_ResNet50_FPN_Weights.COCO_V1
    state = torchvision.models.get_model(name, weights_backbone=None).state_dict()
    state = {key: value for key, value in state.items() if "num_batches" not in key}
    state["backbone.body.bn1.running_var"].fill_(1e-5)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    published = publish(state, weights, folder, monkeypatch)
    torch.save({"model": state}, tuned := tmp_path / published.name)
    images = torch.rand(1, 3, 64, 64)
    expected = torchvision.models.get_model(name, weights=weights).eval().backbone(images)["0"]

    def features(file, text=""):
        (config := tmp_path / f"{len(text)}.yaml").write_text(text)
        (spec,) = model_specs(
            ModelSettings(model=(f"torchvision:{name}",), weights=file, config=config)
        )
        return format_of(spec.location).load_module(spec, "cpu").module.backbone(images)["0"]

    torch.testing.assert_close(features(published), expected)
    with pytest.raises(StartupError, match="batch_norm_eps: 0 if it was fine-tuned"):
        features(tuned)
    torch.testing.assert_close(features(tuned, "batch_norm_eps: 0"), expected)
    assert not torch.allclose(features(tuned, "batch_norm_eps: 0.00001"), expected, rtol=0.1)


@pytest.mark.parametrize(
    ("state", "message"),
    [(dict(list(STATE.items())[1:]), "Missing key"), (STATE | {"5.bias": EMA["0.bias"]}, "Unexp")],
)
def test_a_part_is_not_enough_and_more_is_too_much(loaded, state, message):
    with pytest.raises(StartupError, match=f"does not fit the model: {message}"):
        loaded({"net": state})


def test_each_model_has_its_own_weights(tmp_path):
    torch.save({"a": STATE, "b": EMA}, tmp_path / "both.pth")
    save_file(STATE, tmp_path / "one.safetensors")
    (config := tmp_path / "c.yaml").write_text(
        "models: {x: {weights: one.safetensors}, y: {weights: both.pth, weights_key: b}}"
    )
    specs = tuple(f"{name}={here('convnet')}" for name in "xy")
    settings = ModelSettings(
        model=specs, config=config, engine="torch", device="cpu", recipe="imagenet"
    )
    for source, module in zip(model_specs(settings), (TRAINED, OTHER), strict=True):
        agrees(loading.load(source), module)


@pytest.mark.parametrize("keep_versions", [True, False])
def test_mnasnet(loaded, keep_versions):
    module = torchvision.models.mnasnet0_5(num_classes=3)
    state = module.state_dict() if keep_versions else dict(module.state_dict())
    agrees(loaded({"model": state}, "torchvision:mnasnet0_5"), module)


@pytest.mark.large
def test_densenets_old_names(loaded):
    module = torchvision.models.densenet121(num_classes=3)
    old = {
        re.sub(r"(denselayer\d+\.[a-z]+)(\d)", r"\1.\2", key): value
        for key, value in module.state_dict().items()
        if "num_batches_tracked" not in key
    }
    agrees(loaded(old, "torchvision:densenet121"), module)


def test_an_old_swin_of_timms(loaded, tmp_path):
    sizes = {"depths": (2, 2, 1, 1), "embed_dim": 12}
    name = "swin_tiny_patch4_window7_224"
    timm.models._hub.save_for_hf(timm.create_model(name, **sizes), tmp_path, model_args=sizes)
    module = timm.create_model(name, num_classes=3, **sizes)
    old = {"layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49)}
    for key, value in module.state_dict().items():
        key = re.sub(r"(\d)\.downsample", lambda stage: f"{int(stage[1]) - 1}.downsample", key)
        old[key.replace("head.fc.", "head.")] = value
    agrees(loaded({"model": old}, tmp_path), module)


@pytest.mark.parametrize("transforms", [True, False])
@pytest.mark.large
def test_googlenets_input_transform(loaded, tmp_path, transforms):
    module = torchvision.models.googlenet(init_weights=False, transform_input=transforms)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # so that the input reaches the logits
    with pytest.raises(StartupError, match="state transform_input: true if"):
        loaded(module.state_dict(), "torchvision:googlenet")
    (config := tmp_path / "c.yaml").write_text(f"transform_input: {transforms}")
    model = loaded(module.state_dict(), "torchvision:googlenet", config=config)
    agrees(model, module)
    assert ("transform_input", str(transforms).lower()) in [d[:2] for d in decisions(model.info)]


def test_a_lazy_layer_takes_its_shape_from_the_weights(loaded):
    agrees(loaded(STATE, here("lazy"), recipe="imagenet"), TRAINED)


@pytest.mark.parametrize("name", ["best.pth", "model.safetensors"])
def test_a_clone_without_its_large_files(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        load(here("convnet"), weights=tmp_path / name)
