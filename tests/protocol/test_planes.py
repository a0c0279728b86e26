"""Image tensors written from a table read back bit for bit, by the standard library's parser."""

import json

import numpy as np
import pytest

from pixrelay.protocol import v1

RANDOM = np.random.default_rng(0)
LEVELS = RANDOM.integers(0, 256, (2, 3, 130, 140)).astype(np.float32)
ODD = np.float32([0, -0.0, 1e-30, -3e38, 16777216, 0.1, -123456.79, 1e-5])
TABULATED = {
    "imagenet": (LEVELS / 255 - np.float32([0.485, 0.456, 0.406])[:, None, None]) / 0.225,
    "whole numbers": LEVELS,
    "one plane": LEVELS[:, :1] / 255,
    "black": np.zeros_like(LEVELS),
    "exponents and signed zeros": RANDOM.choice(ODD, LEVELS.shape),
    "not contiguous": LEVELS.transpose(0, 1, 3, 2)[:, :, ::-1],
}
OTHERS = {
    "noise": RANDOM.normal(size=LEVELS.shape).astype(np.float32),
    "neighbours that share a key": 1 + LEVELS % 2 * 1e-6,
    "a denormal that shares zero's key": LEVELS % 2 * np.float32(1e-45),
    "channels last": LEVELS.transpose(0, 2, 3, 1),
    "FP64": LEVELS.astype(np.float64) / 7,
    "so many that padding might pass a limit": np.tile(LEVELS, (10, 1, 1, 1)),
    "small": LEVELS[:, :, :2, :2],
    "no planes": LEVELS[:, :0],
}


def written(images):
    return b"".join(v1.encode_request({"x": images}))


@pytest.mark.parametrize("name", TABULATED | OTHERS)
def test_every_bit_survives(name):
    images = (TABULATED | OTHERS)[name]
    body = written(images)
    read = np.array([row["data"] for row in json.loads(body)["instances"]], images.dtype)
    assert read.tobytes() == images.tobytes()
    assert read.shape == images.shape or not images.size
    assert (b" " in body) == (name in TABULATED)


def test_what_is_not_finite_is_null():
    images = np.ones((1, 1, 128, 128), np.float32)
    images[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    assert json.loads(written(images))["instances"][0]["data"][0][0][:4] == [None, None, None, 1]
