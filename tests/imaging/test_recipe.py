import subprocess
import sys

import pytest
from pydantic import ValidationError

from pixrelay.imaging.recipe import Recipe


def test_the_default_is_imagenets():
    recipe = Recipe()
    assert recipe.shape == (3, 224, 224)
    assert (recipe.mean, recipe.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"size": 32}, {"size": (32, 32)}),
        ({"size": [32], "resize": [40]}, {"size": (32, 32), "resize": 40}),
        ({"mean": 0.5, "std": [2]}, {"mean": (0.5,) * 3, "std": (2,) * 3}),
        ({"mode": "Pad", "background": 0}, {"mode": "pad", "background": (0, 0, 0)}),
        (
            {"interpolation": "CUBIC", "layout": "hwc"},
            {"interpolation": "bicubic", "layout": "HWC"},
        ),
        ({"channels": "gray"}, {"channels": "L", "mean": (0.449,), "std": (0.226,)}),
        ({"channels": "L", "mean": [0.5] * 3}, {"mean": (0.5,)}),
        ({"channels": "bgr"}, {"mean": (0.406, 0.456, 0.485)}),
    ],
)
def test_takes_what_people_write_and_round_trips(written, meant):
    recipe = Recipe(**written)
    assert recipe.model_dump(include=set(meant)) == meant
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


@pytest.mark.parametrize(
    "fields",
    [
        {"size": 0},
        {"size": True},
        {"size": 22.5},
        {"size": [3, 224, 224]},
        {"resize": -1},
        {"std": 0},
        {"mean": float("nan")},
        {"mean": [1, 2]},
        {"mean": [1, 2, 3], "channels": "L"},
        {"background": 256},
        {"mode": "zoom"},
        {"crop_pct": 0.9},
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields):
    for make in (Recipe.model_validate, Recipe().updated):
        with pytest.raises(ValidationError) as caught:
            make(fields)
        assert caught.value.errors()[0]["loc"][0] == next(iter(fields))


@pytest.mark.parametrize(
    ("published", "overrides", "expected"),
    [
        ({"resize": 235}, {"size": 448}, {"resize": 470}),
        ({"resize": (256, 256)}, {"size": [112, 448]}, {"resize": (128, 512)}),
        ({"resize": 235}, {"size": 448, "resize": 500}, {"resize": 500}),
        ({"resize": 235}, {"mode": "squash"}, {"resize": None}),
        ({"resize": 235}, {"mode": "crop"}, {"resize": 235}),
        ({"mean": (0.1, 0.2, 0.6)}, {"channels": "l"}, {"mean": (0.3,)}),
        ({"mean": (0.1, 0.2, 0.6)}, {"channels": "BGR"}, {"mean": (0.6, 0.2, 0.1)}),
        ({"channels": "L", "mean": 0.1}, {"channels": "RGB"}, {"mean": (0.1,) * 3}),
        ({}, {"channels": "BGR", "mean": [1, 2, 3]}, {"mean": (1, 2, 3)}),
    ],
)
def test_an_override_carries_its_dependants_along(published, overrides, expected):
    assert Recipe(**published).updated(overrides).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (["recipe", "payload"], {"PIL", "numpy"}),
        (["preprocess"], {"_pi_heif", "PIL.ImageCms", "PIL.AvifImagePlugin", "torch"}),
    ],
)
def test_imports_stay_light(modules, absent):
    imports = "".join(f"import pixrelay.imaging.{module};" for module in modules)
    command = [sys.executable, "-c", f"{imports}import sys; print(*sys.modules)"]
    assert not absent & set(subprocess.check_output(command, text=True).split())
