"""The epsilon of a detector's batch norms, which its weights don't record.

torchvision sets it to 0 when it loads the COCO_V1 weights of four detectors, so a model that was
fine-tuned from those was trained with 0. One that began with ImageNet's backbone has 1e-5.
"""

from dataclasses import replace
from typing import Any

import torch
from torchvision.ops import FrozenBatchNorm2d

from pixrelay.errors import StartupError
from pixrelay_predictor.pytorch.weights import Found
from pixrelay_predictor.spec import Weights

_DETECTORS = [
    f"{kind}_resnet50_fpn" for kind in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
]
_USUAL = 1e-5
_ROUNDING = 1e-4  # of a channel's scale


def with_its_epsilon(
    module: torch.nn.Module, name: str, found: Found, weights: Weights, published: Any
) -> Found:
    """Sets the epsilon, and notes why. `published` is torchvision's entry for the file, if any."""
    norms = {k: v for k, v in module.named_modules() if isinstance(v, torch.nn.BatchNorm2d)}
    if weights.batch_norm_eps is not None:
        epsilon, reason = weights.batch_norm_eps, "--config"
    elif name not in _DETECTORS:
        return found
    elif published:
        epsilon, reason = 0 if published.name == "COCO_V1" else _USUAL, f"as for {published}"
    elif _could_differ(list(norms.values()), found):
        raise StartupError(
            "its weights don't record the epsilon of its batch norms, which changes its answers. "
            "In a file for --config, state batch_norm_eps: 0 if it was fine-tuned from "
            f"torchvision's default weights, COCO_V1, or else batch_norm_eps: {_USUAL:.5f}"
        )
    else:
        return found
    for key, norm in norms.items():
        frozen = FrozenBatchNorm2d(norm.num_features, epsilon)  # torch's own refuses 0
        frozen.load_state_dict(norm.state_dict())
        module.set_submodule(key, frozen)
    origins = {"batch_norm_eps": f"{epsilon:g}", "batch_norm_eps_reason": reason}
    return replace(found, origins=found.origins | origins)


def _could_differ(norms: list[Any], found: Found) -> bool:
    """Whether the weights may have been trained with 0, and that would change the answers.

    Only frozen batch norms, which have no batch counter, ever get 0. It also needs every variance
    to be positive.
    """
    least = min(float(norm.running_var.min()) for norm in norms)
    are_frozen = not any(key.endswith("num_batches_tracked") for key in found.state)
    return are_frozen and least > 0 and (1 + _USUAL / least) ** 0.5 > 1 + _ROUNDING
