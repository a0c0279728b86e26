"""Folders with files that their own library would apply: each is followed, or named.

The layouts are those that sentence-transformers, PEFT, open_clip and MLflow write.
"""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, normalize

from pixrelay.errors import StartupError
from tests.predictor.small_models import convnet, exported, load, our_tensor, run, scripted

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
VISION = TOWER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
MEAN = "Pooling", {"embedding_dimension": 16, "pooling_mode": "mean"}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *steps, first=("Transformer", "")):
    listed = [first]
    for number, (kind, config) in enumerate(steps, 1):
        listed.append((kind, f"{number}_{kind}"))
        if config:
            write(folder / f"{number}_{kind}/config.json", config)
    modules = [{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in listed]
    write(folder / "modules.json", modules)


def backbone(folder):
    torch.manual_seed(0)
    (model := transformers.Dinov2Model(transformers.Dinov2Config(**VISION))).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return lambda images: model.eval()(images).last_hidden_state


def assert_gives(model, library):
    images = our_tensor(model.info.recipe)
    name = model.info.outputs[0].name
    expected = library(torch.from_numpy(images)).detach()
    np.testing.assert_allclose(run(model, images)[name], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode": "mean"}, lambda t: t.mean(1)),
        ({"pooling_mode": ["lasttoken", "cls"]}, lambda t: torch.cat([t[:, -1], t[:, 0]], 1)),
        ({"pooling_mode": "weightedmean"}, lambda t: torch.arange(1.0, 18) @ t / 153),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
            lambda t: torch.cat([t.amax(1), t.sum(1) / 17**0.5], 1),
        ),
    ],
)
def test_sentence_transformers_pooling(tmp_path, config, pool):
    tokens = backbone(tmp_path)
    write_modules(tmp_path, ("Pooling", config))
    model = load(tmp_path, engine="torch")
    assert model.info.task == "embedding"
    assert_gives(model, lambda images: pool(tokens(images)))


def test_its_later_modules_are_followed_and_count_in_the_cache(tmp_path):
    tokens = backbone(folder := tmp_path / "model")
    dense = "Dense", {"in_features": 16, "out_features": 8, "bias": False}
    write_modules(folder, MEAN, dense, ("Normalize", None))
    write(folder / "config_sentence_transformers.json", {"truncate_dim": 4})
    for weight in torch.randn(2, 8, 16):
        save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
        assert_gives(
            load(folder, cache_dir=tmp_path),
            lambda images, w=weight: normalize(linear(tokens(images).mean(1), w).tanh())[:, :4],
        )


def test_its_clip_module_in_a_subfolder(tmp_path):
    config = transformers.CLIPConfig(text_config=TOWER, vision_config=VISION, projection_dim=8)
    (clip := transformers.CLIPModel(config).eval()).save_pretrained(tmp_path / "0_CLIPModel")
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(tmp_path / "0_CLIPModel")
    write_modules(tmp_path, first=("CLIPModel", "0_CLIPModel"))
    assert_gives(
        load(tmp_path, engine="torch"),
        lambda images: clip.visual_projection(clip.vision_model(images).pooler_output),
    )


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([MEAN, ("LSTM", None)], "lists sentence_transformers.models.LSTM"),
        ([("Pooling", {"pooling_mode": "median"})], "Pooling .* the mode median"),
        ([("Pooling", {"temperature": 2})], "Pooling .* the setting temperature"),
        ([MEAN, ("Dense", {"in_features": 16})], "has no 2_Dense/pytorch_model.bin"),
        ([], "lists no Pooling"),
    ],
)
def test_a_module_that_is_not_followed_is_named(tmp_path, steps, message):
    backbone(tmp_path)
    write_modules(tmp_path, *steps)
    with pytest.raises(StartupError, match=message):
        load(tmp_path, engine="torch")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves tmp_path/repo as the hub would. It records the files that it is asked for."""
    asked, faults = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(name := self.path.split("/", 5)[-1])
            exists = (file := tmp_path / "repo" / name).is_file()
            content = file.read_bytes() if exists else b""
            self.send_response(faults.get(name, 200 if exists else 404))
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield asked, faults
        server.shutdown()


def test_from_the_hub_and_from_a_cache_that_lacks_its_modules(tmp_path, hub):
    asked, faults = hub
    tokens = backbone(tmp_path / "repo")
    write_modules(tmp_path / "repo", MEAN)
    faults["modules.json"] = 403  # which doesn't show that there is none
    with pytest.raises(StartupError, match=r"did not give its modules\.json"):
        load("owner/name", engine="torch")
    faults.clear()
    assert_gives(load("owner/name", engine="torch"), lambda images: tokens(images).mean(1))
    asked.clear()
    load("owner/name", engine="torch")
    assert not asked
    next((tmp_path / "hub").glob("*/snapshots/*/modules.json")).unlink()
    assert_gives(load("owner/name", engine="torch"), lambda images: tokens(images).mean(1))


@pytest.mark.parametrize("has_model", [True, False])
def test_a_peft_adapter_is_named(tmp_path, has_model):
    if has_model:
        backbone(tmp_path)
    write(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(StartupError, match=r"adapter_config\.json is a PEFT adapter.*merge_and"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "kind"),
    [
        ("open_clip_config.json", {"model_cfg": {}}, "an open_clip model"),
        ("config.json", {"encoder_name": "resnet18"}, "segmentation_models_pytorch"),
        ("MLmodel", {"flavors": {"transformers": {}}}, "MLflow model of the flavor transformers"),
    ],
)
def test_another_librarys_folder_is_named_with_a_way_out(tmp_path, file, content, kind):
    write(tmp_path / file, content)
    with pytest.raises(StartupError, match=f"{kind}.*Other libraries"):
        load(tmp_path)


def test_mlflows_graphs_are_served_and_its_pickles_are_not(tmp_path):
    (data := tmp_path / "data").mkdir()
    (tmp_path / "MLmodel").write_text("flavors:\n  pytorch:\n    model_data: data\n")
    torch.save(convnet(), data / "model.pth")
    with pytest.raises(StartupError, match=r"MLflow model whose model\.pth is a pickle"):
        load(tmp_path)
    scripted(convnet(1)).save(data / "model.pth")
    assert_gives(load(tmp_path, engine="torch", recipe="imagenet"), convnet(1))
    exported(data, convnet(2))
    assert_gives(load(tmp_path, engine="torch", recipe="imagenet"), convnet(2))


def tower(name, classes, **options):
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 1}
    module = timm.create_model(name, num_classes=classes, **sizes, **options).eval()
    module.blocks[0].mlp.fc1.weight.data *= 30  # so that its activation matters
    module.blocks[0].mlp.fc2.weight.data *= 30
    return module


@pytest.mark.parametrize(("task", "width"), [(None, 512), ("embedding", 8)])
def test_a_clip_tower_keeps_its_projection(tmp_path, task, width):
    module = tower("vit_base_patch32_clip_224.laion2b", width)
    timm.models.save_for_hf(module, tmp_path, safe_serialization=True)
    model = load(tmp_path, task=task, engine="torch")
    assert model.info.task == "embedding"
    assert_gives(model, module)


def test_openais_tower_gets_the_activation_that_it_was_trained_with(tmp_path):
    name = "vit_base_patch32_clip_224.openai"
    timm.models.save_for_hf(tower(name, 512), tmp_path, safe_serialization=True)
    assert_gives(load(tmp_path, engine="torch"), tower(name, 512, act_layer="quick_gelu"))


def test_a_classifier_that_was_trained_from_a_tower_loses_its_head(tmp_path):
    module = tower("vit_base_patch32_clip_224.laion2b", 5)
    module.head.bias.data += 0.1
    timm.models.save_for_hf(module, tmp_path, safe_serialization=True)
    module.reset_classifier(0)
    assert_gives(load(tmp_path, task="embedding", engine="torch"), module)


def test_the_older_keys_of_timms_config(tmp_path):
    module = tower("vit_tiny_patch16_224", 3)
    timm.models.save_for_hf(module, tmp_path, safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    older = {"num_classes": 2, "label_offset": 1, "input_size": [3, 224, 224]}
    config["model_args"].pop("num_classes", None)
    write(
        tmp_path / "config.json",
        config | {"num_classes": 2, "pretrained_cfg": config["pretrained_cfg"] | older},
    )
    assert len(load_file(tmp_path / "model.safetensors")["head.bias"]) == 3
    library = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert_gives(load(tmp_path, engine="torch"), library)


def test_the_labels_of_timms_oldest_configs(tmp_path):
    module = timm.create_model("test_resnet", num_classes=2)
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    write(
        tmp_path / "config.json",
        {"architecture": "test_resnet", "num_classes": 2, "labels": ["a", "b"]},
    )
    assert load(tmp_path, engine="torch").info.labels == ("a", "b")
