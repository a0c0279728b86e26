"""Models whose outputs show exactly what reached them."""

import torch

from pixrelay import TensorSpec
from pixrelay.tensors import DTYPES


class Echo(torch.nn.Module):
    """An input and an output of every datatype."""

    input_specs = tuple(TensorSpec(datatype, [-1, 2], name=datatype) for datatype in DTYPES)

    def forward(self, *tensors):
        return dict(zip(DTYPES, tensors, strict=True))


class Tinted(torch.nn.Module):
    """An image, with a second input beside it."""

    recipe = {"size": [4, 4], "mean": 0, "std": 1}  # noqa: RUF012
    input_specs = (
        TensorSpec("FP32", [-1, 3, 4, 4], name="image"),
        TensorSpec("INT64", [-1], name="gain"),
    )

    def forward(self, image, gain):
        colour = image.mean((2, 3))
        return {"colour": colour * gain[:, None], "brightest": colour.argmax(1)}


class Corner(torch.nn.Module):
    """The first pixel of each image, as it arrived."""

    recipe = {"size": 4}  # noqa: RUF012
    input_specs = (TensorSpec("FP32", [-1, 3, 4, 4], name="pixels"),)

    def forward(self, pixels):
        return pixels[:, :, 0, 0]


class Above(torch.nn.Module):
    """No batch: scalars both ways, and an output that may be empty or not finite."""

    input_specs = (TensorSpec("FP32", [-1], name="values"), TensorSpec("FP32", [], name="limit"))

    def forward(self, values, limit):
        above = values > limit
        return {"count": above.sum(), "where": above.nonzero(), "log": values.log()}


class Words(torch.nn.Module):
    """A lone input of text."""

    input_specs = (TensorSpec("BYTES", [-1, 2], name="words"),)

    def forward(self, words):
        return words[:, ::-1]


class Oracle(torch.nn.Module):
    """An output that has the name of the server's own."""

    input_specs = (TensorSpec("FP32", [-1, 2], name="question"),)

    def forward(self, question):
        return {"answers": question * 2}
