"""Each of transformers' detectors, segmenters and backbones, built small with seeded weights."""

from functools import partial

import timm
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.image_processing_auto import (
    IMAGE_PROCESSOR_MAPPING_NAMES,
    AutoImageProcessor,
)

from tests.sweep.classifiers import LABELS, PROCESSORS, architectures, awaken

MAPPINGS = {
    "object-detection": modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    "image-segmentation": modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    "image-feature-extraction": modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES,
}
# A config gets each of these for which it has a larger number.
SMALL = {
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "num_key_value_attention_heads": 2},
    **{"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"num_queries": 20, "fusion_hidden_size": 16, "pooler_output_size": 32, "vocab_size": 600},
    **{"auxiliary_channels": 16, "decoder_hidden_size": 32, "aspp_out_channels": 32},
}


def square(side):
    return {"size": {"height": side, "width": side}}


def _resnet(*stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4}
    return {"backbone_config": {"model_type": "resnet", "out_indices": [*stages], **sizes}}


def _hgnet(*stages):
    sizes = {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}
    return {"backbone_config": {"model_type": "hgnet_v2", "out_indices": [*stages], **sizes}}


def _vit(family, layers, **more):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": layers}
    return {"model_type": family, **sizes, **more}


_FOUR_STAGES = {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
_ITS_CHANNELS = {"encoder_in_channels": [16, 32, 32]}
_TIMM_RESNET = {"model_type": "timm_backbone", "backbone": "resnet10t", "out_indices": [4]}
_OCR_LAYERS = ["reduce_channel", "return_channel"] + [
    f"{kind}_{ratio}ratio"
    for kind in (
        "vertical_long_to_small_conv",
        "horizontal_small_to_long_conv",
        "symmetric_conv_long",
    )
    for ratio in ("long", "mid", "short")
]
_OCR_NECK = {
    **{"neck_out_channels": 32, "scale_factor_list": [1, 2, 4, 8], "kernel_list": [3, 2, 2]},
    "intraclass_block_config": {layer: [1, 1, 0] for layer in _OCR_LAYERS},
}
_FIT = {"size": {"shortest_edge": 128, "longest_edge": 224}}
_CROP = {"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}
# Where the defaults are huge, are missing, or don't fit each other.
CONFIGS = {
    **dict.fromkeys(("conditional_detr", "dab-detr", "table-transformer"), _resnet(4)),
    **dict.fromkeys(("rt_detr", "rt_detr_v2"), _resnet(2, 3, 4) | _ITS_CHANNELS),
    **dict.fromkeys(("d_fine", "deimv2", "pp_doclayout_v4"), _hgnet(2, 3, 4)),
    **dict.fromkeys(("pp_ocrv5_server_det", "pp_ocrv6_medium_det"), _hgnet(1, 2, 3, 4) | _OCR_NECK),
    **dict.fromkeys(("beit", "data2vec-vision"), _FOUR_STAGES),
    "cohere2_vision": {
        "vision_config": _vit("siglip_vision_model", 1, image_size=512, patch_size=16),
        "text_config": _vit("cohere2", 1, vocab_size=600, num_key_value_heads=2),
        "alignment_intermediate_size": 32,
    },
    "deformable_detr": _resnet(2, 3, 4),
    "depth_pro": {
        "patch_size": 32,
        "intermediate_hook_ids": [1, 0],
        **{"intermediate_feature_dims": [8, 8], "scaled_images_feature_dims": [8, 8, 8]},
        **{
            f"{part}_model_config": _vit("dinov2", 2, image_size=32, patch_size=8)
            for part in ("image", "patch", "fov")
        },
    },
    "detr": {"backbone_config": _TIMM_RESNET},
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3], "image_size": 128},
    "efficientnet": {"width_coefficient": 0.5, "depth_coefficient": 0.25, "hidden_dim": 640},
    "imagegpt": {"n_embd": 32, "n_layer": 2},
    "levit": {"hidden_sizes": [32, 64, 96], "num_attention_heads": [1, 2, 3]},
    "llama4_vision_model": {
        **{"image_size": 336, "intermediate_size": 128, "vision_output_dim": 32},
        **{"projector_input_dim": 32, "projector_output_dim": 32},
    },
    "lw_detr": {
        "backbone_config": _vit(
            "lw_detr_vit", 2, image_size=256, window_block_indices=[0], out_indices=[1, 2]
        ),
        "projector_scale_factors": [1.0],
    },
    "mlcd_vision_model": {"image_size": 224},
    "mllama_vision_model": {
        **{"image_size": 224, "attention_heads": 2},
        **{"num_global_layers": 1, "intermediate_layers_indices": [0]},
    },
    "pixio": {"image_size": 224},
    "pp_doclayout_v2": {
        **_hgnet(2, 3, 4),
        **{"class_thresholds": [0.5] * len(LABELS), "class_order": [*range(len(LABELS))]},
        "reading_order_config": {"num_hidden_layers": 1},
    },
    "pp_doclayout_v3": _hgnet(1, 2, 3, 4),
    "pp_ocrv6_small_det": _resnet(1, 2, 3, 4) | {"layer_list_out_channels": [16, 16, 32, 32]},
    "rf_detr": {"backbone_config": _vit("rf_detr_dinov2", 2, image_size=224, out_indices=[1, 2])},
    "sapiens2": {
        "head_config": {"upsample_out_channels": [16, 16], "conv_out_channels": [16]},
    },
    "swin2sr": {"embed_dim": 12, "depths": [1], "num_heads": [2]},
    "timm_backbone": {"backbone": "resnet10t"},
    "timm_wrapper": {
        "architecture": "resnet10t",
        "pretrained_cfg": timm.get_pretrained_cfg("resnet10t").to_dict(remove_source=True),
    },
    "tipsv2_dpt": {
        "backbone_config": _vit(
            "tipsv2_vision_model", 4, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
        ),
    },
    "upernet": _resnet(1, 2, 3, 4) | {"auxiliary_in_channels": 32},
    "vit_mae": {"mask_ratio": 0.0},  # or it drops patches at random
    "yolos": {"num_detection_tokens": 20},
}
# The class where transformers names none, and settings like the published models', but smaller.
SETTINGS = {
    **PROCESSORS,
    **dict.fromkeys(("conditional_detr", "deformable_detr", "detr", "yolos"), (None, _FIT)),
    **dict.fromkeys(("d_fine", "deimv2"), ("RTDetrImageProcessor", square(128))),
    **dict.fromkeys(("rt_detr", "rt_detr_v2"), ("RTDetrImageProcessor", square(128))),
    **{f"pp_doclayout_v{number}": (None, square(128)) for number in (2, 3, 4)},
    **dict.fromkeys(("depth_pro", "dpt", "segformer", "upernet"), (None, square(128))),
    **dict.fromkeys(("mobilevit", "mobilevitv2"), (None, _CROP)),
    **dict.fromkeys(("rf_detr", "sapiens2", "tipsv2_dpt"), (None, square(224))),
    **dict.fromkeys(("timm_backbone", "vitdet"), ("ViTImageProcessor", {})),
    "dab-detr": ("ConditionalDetrImageProcessor", _FIT),
    "dinov3_convnext": ("DINOv3ViTImageProcessor", {}),
    "lw_detr": (None, square(256)),
    "mlcd_vision_model": ("CLIPImageProcessor", {}),
    "siglip_vision_model": ("SiglipImageProcessor", {}),
    "table-transformer": (None, _FIT),
    "tipsv2_vision_model": ("Tipsv2ImageProcessor", {}),
    "videoprism_vision_model": ("VivitImageProcessor", {}),
}


def members():
    """(pipeline, name) for each."""
    return [(task, name) for task, mapping in MAPPINGS.items() for name in architectures(mapping)]


def build(task, name, folder, photo):
    torch.manual_seed(0)
    builder = getattr(transformers, name)
    family = builder.config_class.model_type
    model = builder(_config(builder.config_class, task))
    model.save_pretrained(folder)
    if family != "timm_wrapper":  # its config describes its processor too
        kind, options = SETTINGS.get(family, (None, {}))
        kind = kind or next(iter(IMAGE_PROCESSOR_MAPPING_NAMES[_mapped(task, name)].values()))
        getattr(transformers, kind.removesuffix("Pil"))(**options).save_pretrained(folder)
    pipeline = pipeline_of(task, model, folder)
    processor = pipeline.image_processor
    try:
        pipeline.forward(pipeline.preprocess(photo))
    except Exception as error:
        raise NoPipelineError(f"its pipeline fails on a photo: {error!r:.120}") from None
    _sharpen(model)
    if any(isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        awaken(model, partial(_run, model, processor), photo, bias=1)
    else:  # it has no statistics to gather
        awaken(model, lambda *_: None, photo, bias=1)
    if task == "image-segmentation":
        _even_out(model, processor, photo)
    model.save_pretrained(folder)


def pipeline_of(task, model, folder):
    processor = AutoImageProcessor.from_pretrained(folder)
    return transformers.pipeline(task, model.eval(), image_processor=processor, device="cpu")


class NoPipelineError(Exception):
    """It takes a video or a text."""


def _mapped(task, name):
    return next(family for family, each in MAPPINGS[task].items() if each == name)


def _config(kind, task):
    own = CONFIGS.get(kind.model_type, {})
    defaults = kind().to_dict()
    small = {k: v for k, v in SMALL.items() if type(defaults.get(k)) is int and defaults[k] > v}
    if depths := defaults.get("depths"):
        small["depths"] = [min(depth, 2 if "window_size" in defaults else 1) for depth in depths]
    if kind.model_type == "dab-detr":  # its hidden_size is the width of its decoder
        del small["hidden_size"]
    if task != "image-feature-extraction":
        small["id2label"] = dict(enumerate(LABELS))
    return kind(**small | own)


def _run(model, processor, *images):
    model(processor([*images], return_tensors="pt").pixel_values)


def _sharpen(model):
    """Seeded layers shrink what they get, so that the photo would be lost among the biases."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)


def _even_out(model, processor, photo):
    """Or one class would win every pixel of every photo."""
    convolutions = [m for m in model.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)]
    heads = [m for m in convolutions if len(m.weight) == len(LABELS) and m.bias is not None]
    with torch.no_grad():
        means = model(**processor(photo, return_tensors="pt")).logits.mean((0, 2, 3))
        for head in heads:
            head.bias -= means
