"""Wraps a transformers model whose processor pads images at the bottom and right.

We serve it with one input, so its `pixel_mask` is derived from the image: trailing rows and columns
that hold only zeros count as padding.
"""

from inspect import signature
from typing import Any

import torch

from pixrelay.imaging.recipe import Recipe
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO, tensor_of


class Padded(torch.nn.Module):
    """Calls the model as its pipeline does. Its boxes are relative to the padded tensor."""

    tolerance: torch.Tensor

    def __init__(self, model: Any, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.reads_mask = _reads_mask(model, recipe)
        # The recipe pads with the integer pixel value that normalises closest to zero.
        half_a_level = 0.51 * recipe.scale / torch.tensor(recipe.std)
        self.register_buffer("tolerance", half_a_level.view(-1, 1, 1))

    def forward(self, pixel_values: torch.Tensor) -> dict[str, Any]:
        is_photo = (pixel_values.abs() > self.tolerance).any(1)
        rows, columns = _up_to_last(is_photo.any(2)), _up_to_last(is_photo.any(1))
        mask = rows[:, :, None] * columns[:, None, :]
        pixel_values = pixel_values * mask[:, None]
        if not self.reads_mask:
            return dict(self.model(pixel_values))
        outputs = dict(self.model(pixel_values, pixel_mask=mask.long()))
        if "pred_boxes" in outputs:  # with a mask, boxes are relative to the unpadded photo
            shares = torch.stack([columns.mean(1), rows.mean(1)] * 2, 1)
            outputs["pred_boxes"] = outputs["pred_boxes"] * shares[:, None]
        return outputs


def _reads_mask(model: Any, recipe: Recipe) -> bool:
    """Whether the mask changes the output. RT-DETR accepts one, and never reads it."""
    if "pixel_mask" not in signature(model.forward).parameters:
        return False
    images = torch.from_numpy(tensor_of(SAMPLE_PHOTO.read_bytes(), recipe))[None]
    half = torch.ones(1, *recipe.size, dtype=torch.long)
    half[:, recipe.size[0] // 2 :] = 0
    with torch.no_grad():
        first, second = (model(images, pixel_mask=m)[0] for m in (half, torch.ones_like(half)))
    return not torch.equal(first, second)


def _up_to_last(flags: torch.Tensor) -> torch.Tensor:
    """Ones as far as each row's last true value. A row without any is all ones."""
    places = torch.arange(flags.shape[1], device=flags.device)
    last = (flags * places).amax(1, keepdim=True)
    return ((places <= last) | ~flags.any(1, keepdim=True)).float()
