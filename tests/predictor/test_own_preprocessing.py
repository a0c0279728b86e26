"""A model that resizes or normalises by itself answers as it does for the photo's own pixels."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from tests.predictor.small_models import (
    PHOTO,
    Function,
    exported,
    here,
    load,
    our_tensor,
    run,
    traced,
)
from tests.predictor.small_models import scripted as script
from tests.predictor.test_scores import onnx_file

pytestmark = pytest.mark.warm_starts
LEVELS = transforms.PILToTensor()(Image.open(PHOTO))[None].float()
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
IMAGENET = Function(lambda x: (x - MEAN) / STD)


def net():
    """It gives a thumbnail of what it got, so that a wrong crop or scale shows."""
    first = nn.Conv2d(3, 3, 1, bias=False)
    first.weight.data = torch.eye(3).reshape(3, 3, 1, 1)
    return nn.Sequential(first, nn.AdaptiveAvgPool2d(4), nn.Flatten()).eval()


def agrees(model, module, pixels):
    (got,) = run(model, our_tensor(model.info.recipe)).values()
    np.testing.assert_allclose(got, module(pixels).detach(), atol=0.03)


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize(
    "steps",
    [
        [transforms.Resize([256]), transforms.CenterCrop(224), transforms.Normalize([0.4], [0.2])],
        [transforms.Resize([160, 192]), transforms.Normalize([0.5], [0.5])],
    ],
)
def test_scripted_transforms(tmp_path, engine, steps):
    module = nn.Sequential(*steps, net())
    script(module).save(tmp_path / "model.pt")
    model = load(tmp_path / "model.pt", engine=engine, cache_dir=tmp_path)
    agrees(model, module, LEVELS / 255)
    for size in ((224, 224), (300, 500), (411, 290)):  # tensors of any size still get their answer
        images = torch.rand(1, 3, *size)
        (got,) = run(model, images.numpy()).values()
        np.testing.assert_allclose(got, module(images).detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("step", "scale"),
    [
        (IMAGENET, 1 / 255),
        (lambda x: x * 2 - 1, 1 / 255),
        (lambda x: (x - 0.1307) / 0.3081, 1 / 255),
        (lambda x: x / 255, 1),
        (lambda x: IMAGENET(x / 255), 1),
        (lambda x: (x - 127.5) / 128, 1),
    ],
)
def test_a_program_that_normalises(tmp_path, step, scale):
    module = nn.Sequential(Function(step), net())
    model = load(exported(tmp_path, module, (2, 3, 224, 224)), engine="torch")
    cropped = transforms.CenterCrop(224)(transforms.Resize(256)(LEVELS))
    agrees(model, module, cropped * scale)


def test_a_program_of_one_size_that_resizes(tmp_path):
    module = nn.Sequential(transforms.Resize((64, 64)), IMAGENET, net())
    model = load(exported(tmp_path, module, (2, 3, 240, 240)), engine="torch")
    agrees(model, module, LEVELS / 255)


def learned_norm():
    layer = nn.BatchNorm2d(3).eval()
    layer.running_mean.fill_(0.5)
    return layer


@pytest.mark.parametrize(
    "first",
    [
        nn.Identity(),
        nn.ZeroPad2d(3),
        nn.Upsample(scale_factor=2),
        learned_norm(),
        transforms.Normalize([0.0], [100.0]),  # an ordinary scale
        transforms.Normalize([-1.0], [1 / 127.5]),  # it takes levels from -1 to 1
        transforms.Normalize([0.065, 0.196, 0.418], [2.18, 2.23, 2.22]),  # Inception's own
    ],
)
def test_other_first_steps_show_nothing(tmp_path, first):
    module = nn.Sequential(first, net())
    script(module).save(tmp_path / "model.pt")
    assert load(tmp_path / "model.pt", engine="torch").info.recipe is None


def engine_for(file):
    return {"engine": "auto" if file.suffix == ".onnx" else "torch", "cache_dir": file.parent}


def swapped(x):
    return x[:, [2, 1, 0]]


@pytest.mark.parametrize(
    ("save", "step", "order", "scale"),
    [
        (exported, lambda x: IMAGENET(swapped(x)), swapped, 1 / 255),
        (exported, lambda x: swapped(IMAGENET(x)), torch.clone, 1 / 255),
        (exported, lambda x: (x - 255 * MEAN.flip(0)) / 58, swapped, 1),  # Caffe's
        (exported, lambda x: (swapped(x) - 255 * MEAN.flip(0)) / 58, torch.clone, 1),  # Keras's
        (onnx_file, lambda x: IMAGENET(swapped(x) / 255), swapped, 1),
    ],
)
def test_imagenets_means_show_the_order_of_the_colours(tmp_path, save, step, order, scale):
    file = save(tmp_path, module := nn.Sequential(Function(step), net()))
    model = load(file, **engine_for(file))
    cropped = transforms.CenterCrop(32)(transforms.Resize(model.info.recipe.resize or 36)(LEVELS))
    agrees(model, module, order(cropped) * scale)


def normalising_batch_norm():
    layer = nn.BatchNorm2d(3).eval()
    layer.running_mean, layer.running_var = MEAN.ravel(), STD.ravel() ** 2
    return layer


@pytest.mark.parametrize("save", [exported, onnx_file])
@pytest.mark.parametrize(
    ("first", "message"),
    [
        (Function(lambda x: swapped(x) / 255), "may be RGB or BGR"),
        (normalising_batch_norm(), "batch norm, whose statistics suggest levels from 0 to 1"),
    ],
)
def test_a_first_step_that_fits_two_recipes(tmp_path, save, first, message):
    file = save(tmp_path, nn.Sequential(first, net()).eval())
    with pytest.raises(StartupError, match=message) as refusal:
        load(file, task="embedding", **engine_for(file))
    assert "--recipe imagenet" not in str(refusal.value)


def test_imagenets_recipe_keeps_what_the_model_does_itself(tmp_path):
    file = exported(tmp_path, nn.Sequential(IMAGENET, net()))
    assert load(file, engine="torch", recipe="imagenet").info.recipe.std == (1, 1, 1)


def test_the_config_has_the_last_word(tmp_path):
    file = exported(tmp_path, nn.Sequential(IMAGENET, net()))
    (config := tmp_path / "c.yaml").write_text("recipe: {mean: 0.5, std: 0.25}")
    assert load(file, engine="torch", config=config).info.recipe.std == (0.25,) * 3


def test_a_raw_detector_needs_a_recipe_or_tensors(tmp_path):
    with pytest.raises(StartupError, match=r"resizes each photo itself.*--recipe"):
        load(here("faster_rcnn"), engine="torch", task="raw")
    (tensors := tmp_path / "tensors.yaml").write_text("inputs: [{shape: [1, 3, -1, -1]}]")
    assert load(here("faster_rcnn"), engine="torch", task="raw", config=tensors).info.recipe is None
    (sized := tmp_path / "sized.yaml").write_text("recipe: {size: [96, 128], mode: squash}")
    recipe = load(here("faster_rcnn"), engine="torch", task="raw", config=sized).info.recipe
    assert (recipe.mean, recipe.std) == ((0, 0, 0), (1, 1, 1))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("first", "mean"), [(nn.Identity(), Recipe().mean), (IMAGENET, (0, 0, 0))])
def test_a_quantised_model(tmp_path, first, mean):
    layers = torch.ao.nn.quantized
    steps = layers.Quantize(0.02, 128, torch.quint8), layers.Conv2d(3, 3, 1), layers.DeQuantize()
    file = traced(tmp_path, nn.Sequential(first, *steps, net()))
    assert load(file, engine="torch", recipe="imagenet").info.recipe.mean == mean


class Branches(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join, self.net = join, net()

    def forward(self, x):
        return self.join(self.net, x, nn.functional.interpolate(x, (16, 16), mode="bilinear"))


@pytest.mark.parametrize(
    "join",
    [
        lambda net, x, small: net(small) + net(x),
        lambda net, x, small: net(x) + net(small),
        lambda net, x, small: net(x * net(small).mean(1).view(-1, 1, 1, 1)),
        lambda net, x, small: x * net(small).mean(1).view(-1, 1, 1, 1),
    ],
)
def test_a_thumbnail_for_one_branch_keeps_the_default(tmp_path, join):
    file = traced(tmp_path, Branches(join))
    assert load(file, engine="torch", recipe="imagenet").info.recipe == Recipe()


def test_a_tensor_made_like_the_image_is_no_branch(tmp_path):
    file = traced(tmp_path, Branches(lambda net, x, small: net(small + x.new_zeros(1))))
    assert load(file, engine="torch", recipe="imagenet").info.recipe.size == (16, 16)


def test_two_sizes_need_a_recipe(tmp_path):
    module = Branches(lambda net, x, small: net(small) + net(nn.functional.interpolate(x, 64)))
    with pytest.raises(StartupError, match=r"resizes each photo itself.*--recipe"):
        load(traced(tmp_path, module), engine="torch")


def to_multiples_of_64(x):
    return nn.functional.interpolate(x, [(side + 63) // 64 * 64 for side in x.shape[2:]])


@pytest.mark.parametrize(
    ("save", "first"), [(traced, Function(to_multiples_of_64)), (exported, nn.Upsample(None, 2))]
)
def test_a_size_that_follows_the_inputs_keeps_the_default(tmp_path, save, first):
    file = save(tmp_path, nn.Sequential(first, net()), (2, 3, 224, 224))
    assert load(file, engine="torch", recipe="imagenet").info.recipe == Recipe()
