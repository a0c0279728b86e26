"""Small real models, each served as small_models.py:NAME, and helpers to load them."""

import hashlib
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pixrelay import TensorSpec
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.serving.admission import Admission, Ticket
from pixrelay.serving.call import Call
from pixrelay.settings import ModelSettings, ServerSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.pytorch.jit import restore_jit

PHOTO = Path(__file__).parents[2] / "examples" / "coffee.jpg"
ROWS_OF_4 = [TensorSpec("FP32", [-1, 4])]
ANY_LENGTH = [TensorSpec("FP32", [-1, -1])]


def load(spec, **settings):
    settings = ModelSettings(model=(str(spec),), device="cpu", **settings)
    return loading.load(*model_specs(settings))


def here(name):
    return f"{__file__}:{name}"


def run(model, *arrays, alone=False):
    inputs = dict(zip((spec.name for spec in model.info.inputs), arrays, strict=True))
    return model.engine.run(inputs, alone=alone)


def contract(specs):
    return {spec.name: str(spec) for spec in specs}


def our_tensor(recipe):
    pixels, _ = Preprocessor(10**8).prepare(PHOTO.read_bytes(), recipe)
    return normalise(pixels, recipe)[None]


def levels_apart(ours, theirs, recipe):
    return (np.abs(ours - theirs.numpy()) * np.reshape(recipe.std, (3, 1, 1))).mean() / recipe.scale


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return restore_jit().script(module)


def exported(folder, module, shape=(2, 3, 32, 32)):
    torch.export.save(torch.export.export(module, (torch.rand(shape),)), folder / "model.pt2")
    return folder / "model.pt2"


def traced(folder, module, shape=(2, 3, 224, 224)):
    with warnings.catch_warnings(action="ignore"):
        restore_jit().trace(module, torch.rand(shape), check_trace=False).save(folder / "model.pt")
    return folder / "model.pt"


class Function(nn.Module):
    def __init__(self, function, input_specs=ROWS_OF_4, **stated):
        super().__init__()
        self.function = function
        self.input_specs = input_specs
        vars(self).update(stated)

    def forward(self, *inputs):
        return self.function(*inputs)


def convnet(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 5, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)).eval()


def tabular(seed=0):
    torch.manual_seed(seed)
    module = nn.Linear(4, 3).eval()
    module.input_specs = ROWS_OF_4
    return module


def one_row():
    return Function(lambda x: x + 1, [TensorSpec("FP32", [1, 4])])


def colour():
    """Names the strongest colour: a classifier that is right without training."""
    convolution = nn.Conv2d(3, 3, 1, bias=False)
    convolution.weight.data = torch.eye(3).reshape(3, 3, 1, 1)
    module = nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module.labels = ["red", "green", "blue"]
    module.recipe = {"size": 8, "mode": "squash", "mean": 0, "std": 1}
    return module


def huge_token():
    """Attention and a GELU, which meets one token far larger than the rest, as in ViT."""
    dense = nn.Linear(3, 3, bias=False)
    dense.weight.data = torch.eye(3) + 0.1
    first = nn.Linear(3, 3, bias=False)
    first.weight.data = torch.eye(3) * 1.1

    def forward(images):
        tokens = first(images.flatten(2).transpose(1, 2))[:, None]
        tokens = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0]
        tokens = torch.cat([tokens[:, :1] + 1000, tokens], 1)
        return dense(nn.functional.gelu(tokens))[:, 1:].mean(1)

    stated = colour()
    module = Function(
        forward, [TensorSpec("FP32", [-1, 3, 8, 8])], labels=stated.labels, recipe=stated.recipe
    )
    module.first, module.dense = first, dense
    return module


def two_by_two():
    specs = [TensorSpec("FP32", [-1, 4], name="a"), TensorSpec("FP32", [-1, 4], name="b")]
    return Function(lambda a, b: {"gap": a - b, "best": (a * b).argmax(1)}, specs)


def pair():
    return Function(lambda x: (x + 1, None, x.sum(1)))


def any_length():
    return Function(lambda x: (x[:, ::2], x.mean(1, keepdim=True)), ANY_LENGTH)


def centred():
    return Function(lambda x: x - x.mean(0))


def scaled_by_batch():
    return Function(lambda x: x / x.max())


def running_total():
    return Function(lambda x: x.cumsum(0))


def total():
    return Function(lambda x: x.sum())


def branches_on_values():
    return Function(lambda x: -x if x.max() > 100 else x * 2)


def branches_on_rows():
    return Function(lambda x: x * 2 if len(x) > 2 else x + 1)


def branches_unless_compiling():
    return Function(lambda x: x / 255 if not torch.compiler.is_compiling() and x.max() > 50 else x)


def branches_inside_try():
    def forward(x):
        with suppress(Exception):
            x = x / 255 if x.max() > 50 else x
        return x + 1

    return Function(forward)


def mean_of_first_64():
    return Function(lambda x: x[:, :64].sum(1) / x[:, :64].shape[1], ANY_LENGTH)


def padded_to_64():
    return Function(lambda x: nn.functional.pad(y := x[:, :64], (0, 64 - y.shape[1])), ANY_LENGTH)


def scaled_by_root_of_length():
    return Function(lambda x: x.sum(1) / x.shape[1] ** 0.5, ANY_LENGTH)


def unconvertible():
    return Function(torch.special.bessel_j0)


def large_integers():
    return Function(lambda x: x + 1, [TensorSpec("INT64", [-1, 4])])


def identity():
    return nn.Identity()


def in_place():
    return Function(lambda x: x.mul_(2))


def writes_to_a_view():
    def forward(x):
        y = x.clone()
        y[:, ::2] *= 3
        y.view(-1, 2, 2)[:, 0].add_(1)
        return y

    return Function(forward)


def holds_a_script():
    module = Function(lambda x: module.inner(x).abs())
    module.inner = scripted(tabular())
    return module


def branches_round_a_script():
    module = Function(lambda x: module.inner(-x if x.max() > 100 else x))
    module.inner = scripted(tabular())
    return module


def always_drops():
    return Function(nn.functional.dropout)


def unchanged():
    return nn.Identity()


def faster_rcnn():
    from torchvision.models import detection

    torch.manual_seed(0)
    backbone = nn.Conv2d(3, 4, 16, stride=16)
    backbone.out_channels = 4
    anchors = detection.rpn.AnchorGenerator(((32,),), ((1.0,),))
    return detection.FasterRCNN(backbone, 3, 96, 160, rpn_anchor_generator=anchors)


def uses_view():
    module = Function(None, [TensorSpec("FP32", [-1, 3, 8, 8])])
    module.convolution = nn.Conv2d(3, 4, 3)
    module.function = lambda x: module.convolution(x).view(len(x), -1)
    return module


def counts_threads():
    return Function(lambda x: torch.full((len(x),), torch.get_num_threads()))


def breaks_its_contract():
    return Function(lambda x: x, output_specs=[TensorSpec("FP32", [-1, 7])])


def takes_no_images():
    return nn.Linear(4, 3)


def not_a_module():
    return 42


def imports_what_is_missing():
    import no_such_package  # noqa: F401


def sleeps():
    return Function(lambda x: time.sleep(0.001) or x * 2)


def obeys_a_file():
    return Function(lambda x: x * (3 if Path(__file__).with_suffix(".flag").exists() else 2))


def lazy():
    return nn.Sequential(*convnet()[:-1], nn.LazyLinear(3))


def new_call():
    return Call("v2", {}, 60, Ticket(Admission(ServerSettings())))


def publish(state, weights, folder, monkeypatch):
    """Saves seeded weights, and has torchvision's list name them as it does its own files."""
    torch.save(state, file := folder / "seeded.pth")
    name = f"seeded-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(weights.value, "url", (folder / name).as_uri())
    return file.rename(folder / name)
