"""A small classifier of each family, with seeded weights, saved as its library saves it.

Each builder returns the flags that serve it, and the library's own function from a photo to logits.
"""

import timm
import torch
import torchvision
import transformers
from transformers.models.auto.image_processing_auto import (
    IMAGE_PROCESSOR_MAPPING_NAMES,
    AutoImageProcessor,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

CLASSES = 10
LABELS = [f"class {index}" for index in range(CLASSES)]
TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny
    convmixer_1024_20_ks9_p14 convnext_atto crossvit_tiny_240 cs3darknet_focus_s davit_tiny
    deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68 edgenext_xx_small efficientformerv2_s0
    efficientnet_lite0 efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf
    gcvit_xxtiny ghostnet_050 hrnet_w18_small inception_next_atto levit_128s mixer_s32_224
    tf_mobilenetv3_small_minimal_100 mobilevit_xxs nf_regnet_b0 pit_ti_224 poolformer_s12 pvt_v2_b0
    regnetx_002 repvgg_a0 resnest14d resnet10t swin_tiny_patch4_window7_224 vit_tiny_patch16_224
    xcit_nano_12_p16_224
"""
_BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm
_SQUARE, _SHORTER = {"size": {"height": 224, "width": 224}}, {"size": {"shortest_edge": 224}}
_PALETTE = torch.cartesian_prod(*[torch.linspace(-1, 1, 8)] * 3).tolist()
_TINY_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
# Where a default is huge, or the defaults of a model and of its processor don't fit each other.
CONFIGS = {
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "perceiver": {
        **{"d_latents": 64, "num_blocks": 1, "num_self_attends_per_block": 2},
        **{"image_size": 224, "num_cross_attention_heads": 1, "initializer_range": 0.1},
    },
    "pvt": {"num_labels": CLASSES},
    "timm_wrapper": {
        "architecture": "resnet10t",
        "pretrained_cfg": timm.get_pretrained_cfg("resnet10t").to_dict(remove_source=True),
    },
    "shieldgemma2": {"text_config": _TINY_TEXT},
}
PERCEIVER_WIDTHS = {"Learned": 512, "Fourier": 261, "ConvProcessing": 322}
PROCESSORS = {
    **dict.fromkeys(("convnext", "convnextv2", "cvt", "regnet", "resnet"), (None, _SHORTER)),
    "dinov2_with_registers": ("BitImageProcessor", {}),
    "donut-swin": (None, _SQUARE),
    "hgnet_v2": ("RTDetrImageProcessor", _SQUARE),
    "imagegpt": (
        None,
        {"size": {"height": 32, "width": 32}, "clusters": _PALETTE},
    ),
    "mobilevit": (None, {"size": {"shortest_edge": 288}}),
}


def members():
    """(library, name) for each."""
    return [
        *(("torchvision", name) for name in _smallest_of_torchvision()),
        *(("timm", name) for name in TIMM.split()),
        *(
            ("transformers", name)
            for name in architectures(MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES)
        ),
    ]


def build(library, name, folder, photo):
    torch.manual_seed(0)
    builders = {"torchvision": _torchvision, "timm": _timm, "transformers": _transformers}
    return builders[library](name, folder, photo)


def _smallest_of_torchvision():
    models, families = torchvision.models, {}
    for name in models.list_models(models):
        size = models.get_model_weights(name).DEFAULT.meta["num_params"]
        families.setdefault(models.get_model_builder(name).__module__, []).append((size, name))
    return sorted(min(sizes)[1] for sizes in families.values())


def architectures(mapping):
    return sorted({name for e in mapping.values() for name in ([e] if isinstance(e, str) else e)})


def awaken(model, logits_of, photo, bias=0.5):
    """A new model barely sees its input: many weights start near 0, and statistics at 1."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and (weight.abs() < 1e-3).all():
                weight.normal_(0, 0.05)
        model.eval()
        for layer in model.modules():
            if isinstance(layer, _BATCH_NORM):
                layer.train().momentum = None
            # Or a deep stack is chaotic, and magnifies one level's rounding.
            if isinstance(layer, _BATCH_NORM | torch.nn.GroupNorm) and layer.affine:
                layer.weight.fill_(0.5)
                layer.bias.fill_(bias)
        logits_of(*(photo.rotate(angle) for angle in range(15, 360, 60)))
    model.eval()


def _after(transform, model):
    return lambda *images: model(torch.stack([transform(image) for image in images]))


def _torchvision(name, folder, photo):
    options = {"transform_input": True, "init_weights": True}
    options = options if name in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    awaken(model, _after(transform, model), photo)
    torch.save(model.state_dict(), folder / "weights.pth")
    (folder / "labels.txt").write_text("\n".join(LABELS))
    flags = "--weights", folder / "weights.pth", "--labels", folder / "labels.txt"
    if options:  # no weights show it
        (folder / "config.yaml").write_text("transform_input: true")
        flags += "--config", folder / "config.yaml"
    return ("--model", f"torchvision:{name}", *flags), _after(transform, model)


def _timm(name, folder, photo):
    model = timm.create_model(name, num_classes=CLASSES)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    awaken(model, _after(transform, model), photo)
    as_safetensors = not name.startswith("coat_")  # its layers share weights, which they can't hold
    labels = {"label_names": LABELS}
    timm.models._hub.save_for_hf(model, folder, labels, safe_serialization=as_safetensors)
    return ("--model", folder), _after(transform, model)


def _transformers(name, folder, photo):
    builder = getattr(transformers, name)
    family = builder.config_class.model_type
    config = builder.config_class(**CONFIGS.get(family, {}))
    if family == "perceiver":
        config.d_model = PERCEIVER_WIDTHS[name.partition("Classification")[2]]
    config.id2label = dict(enumerate(LABELS))
    vision = getattr(config, "vision_config", config)
    names_its_layers = hasattr(vision, "stage_names")
    if getattr(vision, "num_hidden_layers", None) in (12, 24) and not names_its_layers:
        vision.num_hidden_layers = 2
    (model := builder(config)).save_pretrained(folder)
    if family != "timm_wrapper":  # its config describes its processor too
        kind, options = PROCESSORS.get(family, (None, {}))
        kind = kind or next(iter(IMAGE_PROCESSOR_MAPPING_NAMES[family].values()))
        getattr(transformers, kind)(**options).save_pretrained(folder)
    processor = AutoImageProcessor.from_pretrained(folder)

    def logits_of(*images):
        first, *others = processor(list(images), return_tensors="pt").items()
        return model(first[1], **dict(others))[0]

    if family != "shieldgemma2":  # it needs a text too
        awaken(model, logits_of, photo)
    model.save_pretrained(folder)
    return ("--model", folder), logits_of
