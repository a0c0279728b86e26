"""Real models from the Hugging Face hub, against the libraries that they were published for."""

import platform
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from pixrelay.errors import StartupError
from pixrelay.settings import DEFAULT_MODEL
from tests.predictor.fresh_process import load_afresh
from tests.predictor.small_models import PHOTO, contract, levels_apart, load, our_tensor, run


def snapshot(repo):
    return Path(hf_hub_download(repo, "config.json", local_files_only=True)).parent


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def resnet18(cache):
    return {name: load(DEFAULT_MODEL, engine=name, cache_dir=cache) for name in ("auto", "torch")}


@pytest.fixture(scope="module")
def reference(resnet18):
    return timm.create_model(f"local-dir:{snapshot(DEFAULT_MODEL)}", pretrained=True).eval()


@pytest.mark.parametrize(("engine", "runs_on"), [("auto", "openvino"), ("torch", "torch")])
def test_resnet18_gives_timms_logits(resnet18, reference, engine, runs_on):
    model = resnet18[engine]
    assert model.info.platform == runs_on
    batch = np.concatenate([our_tensor(model.info.recipe), torch.randn(1, 3, 224, 224)])
    expected = reference(torch.from_numpy(batch)).detach()
    for alone in (True, False):
        logits = run(model, batch, alone=alone)["output-0"]
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert model.info.labels[logits[0].argmax()] == "espresso"
    assert model.info.labels[281] == "tabby"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Winograd is for x86 alone")
def test_resnet18_runs_row_by_row_with_winograd(resnet18):
    by_row = resnet18["auto"].engine
    kinds = [node.get_type_name() for node in by_row.engine._graph.get_ops()]
    assert by_row.rows == 1
    assert kinds.count("Convolution") == 10  # of 20


def test_resnet18_has_timms_recipe(resnet18, reference):
    recipe = resnet18["auto"].info.recipe
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    assert levels_apart(our_tensor(recipe), transform(Image.open(PHOTO)), recipe) < 1


@pytest.mark.parametrize("pinned", [False, True])
def test_a_second_start_needs_neither_torch_nor_the_hub(resnet18, cache, pinned):
    spec = f"{DEFAULT_MODEL}@{snapshot(DEFAULT_MODEL).name}" if pinned else DEFAULT_MODEL
    with socket.create_server(("127.0.0.1", 0)) as hub:
        loaded = load_afresh(spec, cache, HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}")
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert not {"torch", "timm", "openvino_telemetry"} & set(loaded["modules"])
    assert loaded["labels"][967] == "espresso"
    expected = run(resnet18["torch"], np.ones((1, 3, 224, 224), np.float32))["output-0"]
    np.testing.assert_allclose(loaded["output"], expected, rtol=0, atol=1e-3)


def test_a_hub_out_of_reach_is_explained(tmp_path):
    loaded = load_afresh(DEFAULT_MODEL, tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "hub did not give its config.json" in loaded["error"]


def test_a_missing_framework_is_explained(resnet18, tmp_path):
    loaded = load_afresh(DEFAULT_MODEL, tmp_path, absent=["torch"])
    assert "torch is missing" in loaded["error"]


def test_a_missing_extra_is_named_with_its_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    (tmp_path / "preprocessor_config.json").touch()
    (tmp_path / "model.safetensors").touch()
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "pixrelay_predictor.formats.hub.transformers_models", False)
    with pytest.raises(StartupError, match=r"pip install './predictor\[transformers\]'"):
        load(tmp_path, engine="torch")


@pytest.mark.large
@pytest.mark.parametrize(
    ("repo", "builder", "outputs"),
    [
        ("microsoft/resnet-50", "AutoModelForImageClassification", {"output-0": "FP32 [-1, 1000]"}),
        (
            "google/vit-base-patch16-224",
            "AutoModelForImageClassification",
            {"output-0": "FP32 [-1, 1000]"},
        ),
        (
            "facebook/dinov2-small",
            "AutoModel",
            {"last_hidden_state": "FP32 [-1, 257, 384]", "pooler_output": "FP32 [-1, 384]"},
        ),
    ],
)
def test_transformers_models_agree_with_transformers(repo, builder, outputs, cache):
    model = load(repo, cache_dir=cache, task=None if "output-0" in outputs else "raw")
    info, folder = model.info, snapshot(repo)
    assert (info.platform, contract(info.outputs)) == ("openvino", outputs)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = processor(Image.open(PHOTO), return_tensors="pt")["pixel_values"]
    assert levels_apart(our_tensor(info.recipe), pixels, info.recipe) < 1
    with torch.no_grad():
        expected = getattr(transformers, builder).from_pretrained(folder)(pixels)
    got = run(model, pixels.numpy())
    for ours, theirs in zip(got.values(), expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    if "output-0" in outputs:
        assert info.labels[got["output-0"].argmax()] == "espresso"
    else:
        assert (info.labels, info.task) == (None, "raw")
        pooled = load(repo, engine="torch", config=PHOTO.parent / "huggingface" / "pooled.yaml")
        (embedding,) = run(pooled, pixels.numpy()).values()
        np.testing.assert_allclose(embedding, expected.pooler_output, rtol=0, atol=1e-3)
