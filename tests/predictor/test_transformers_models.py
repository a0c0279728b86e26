"""Small transformers models that need more than their class and a recipe, against their library."""

import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pixrelay.errors import StartupError
from pixrelay.imaging.geometry import EDGES
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.protocol.request import Reply
from pixrelay.tasks import task_of
from tests.predictor.small_models import PHOTO, load, our_tensor, run

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = {**SIZES, "intermediate_size": 16, "initializer_range": 0.3}
SIDE = 128
AS_IN_THE_GUIDE = {
    "size": {"max_height": SIDE, "max_width": SIDE},
    "do_pad": True,
    "pad_size": {"height": SIDE, "width": SIDE},
}


def saved(folder, model, processor=None):
    model.save_pretrained(folder)
    (processor or transformers.ViTImageProcessor()).save_pretrained(folder)
    return model.eval()


def small_detector(family):
    torch.manual_seed(0)
    if family == "Yolos":
        config = transformers.YolosConfig(**VIT, image_size=[SIDE] * 2, num_detection_tokens=5)
    else:
        backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
        layers = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "num_queries": 5}
        config = transformers.ConditionalDetrConfig(backbone_config=backbone, **layers)
    model = getattr(transformers, f"{family}ForObjectDetection")(config)
    for layer in model.modules():  # or the photo would hardly move the boxes
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, 0, layer.in_features**-0.5)
    return model


@pytest.mark.parametrize(
    ("family", "engine"), [("ConditionalDetr", "openvino"), ("Yolos", "torch")]
)
def test_a_detector_that_was_fine_tuned_with_padding(tmp_path, family, engine):
    processor = getattr(transformers, f"{family}ImageProcessor")(**AS_IN_THE_GUIDE)
    theirs = saved(tmp_path, small_detector(family), processor)
    model = load(tmp_path, engine=engine)
    info, task = model.info, task_of(model.info)({"threshold": "0"})
    for size in (SIDE, 60), (70, SIDE), (SIDE, SIDE):  # nothing is resized, so nothing is rounded
        (photo := Image.open(PHOTO).resize(size)).save(file := io.BytesIO(), "PNG")
        pixels, placement = Preprocessor(10**6).prepare(file.getvalue(), info.recipe)
        outputs = run(model, normalise(pixels, info.recipe)[None])
        (got,) = task.answers(Reply(info, outputs, placements={0: placement}))
        with torch.no_grad():
            outputs = theirs(**processor(photo, return_tensors="pt"))
        # YOLOS has no mask, so it learns the boxes as its processor gives them: with the padding.
        frame = (SIDE, SIDE) if family == "Yolos" else size[::-1]
        (found,) = processor.post_process_object_detection(outputs, 0, [frame])
        boxes = found["boxes"].numpy().clip(0, size * 2)
        expected = np.column_stack([found["scores"], boxes])[(boxes[:, 2:] > boxes[:, :2]).all(1)]
        rows = [[each["score"], *(each["box"][edge] for edge in EDGES)] for each in got]
        assert len(rows) > 0
        np.testing.assert_allclose(rows, expected[np.argsort(-expected[:, 0])], atol=0.01)


def test_a_vit_without_a_pooler_gives_its_class_token(tmp_path):
    vit = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False)
    theirs, model = saved(tmp_path, vit), load(tmp_path, engine="torch")
    images = our_tensor(model.info.recipe)
    expected = theirs(torch.from_numpy(images)).last_hidden_state[:, 0].detach()
    assert model.info.task == "embedding"
    np.testing.assert_allclose(run(model, images)["pooler_output"], expected, atol=1e-5)


def test_a_backbone_with_no_pooler_and_no_class_token_gives_its_tensors(tmp_path):
    config = transformers.BeitConfig(**VIT, use_mean_pooling=True)
    saved(tmp_path, transformers.BeitModel(config, add_pooling_layer=False))
    info = load(tmp_path, engine="torch").info
    assert (info.task, [spec.name for spec in info.outputs]) == ("raw", ["last_hidden_state"])


def test_a_model_that_generates_text_is_sent_to_a_hook(tmp_path):
    decoder = transformers.TrOCRConfig(vocab_size=9, d_model=16, decoder_layers=1)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**VIT), decoder
    )
    saved(tmp_path, transformers.VisionEncoderDecoderModel(config))
    with pytest.raises(StartupError, match=r"generates text.*hook.*`process`"):
        load(tmp_path, engine="torch")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"auto_map": {"AutoModel": "mine.ViTModel"}}, r"auto_map.*mine\.ViTModel.*FILE\.py"),
        ({"quantization_config": {"quant_method": "mine"}}, r"quantization_config \(mine\)"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_transformers_would_pass_over_stops_start_up(tmp_path, fields, message):
    saved(tmp_path, transformers.ViTModel(transformers.ViTConfig(**VIT)))
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    with pytest.raises(StartupError, match=message):
        load(tmp_path, engine="torch")
