"""Which levels a model wants, judged by what two flat images have become at its first layer."""

from typing import Any

import numpy as np

from pixrelay.tensors import Array

GREYS = (0.25, 0.75)


def own_levels(dark: Array, light: Array) -> dict[str, Any]:
    """The recipe's fields that leave the normalising to the model. Empty if it does none."""
    if dark.shape != light.shape:
        return {}
    gains = (light.astype(np.float64) - dark) / (GREYS[1] - GREYS[0])
    if not (moved := np.abs(gains) > 1e-5).any():  # padding does not move
        return {}
    gain = np.quantile(gains[moved], 0.5, method="lower")
    # The level that becomes 0.
    mean = np.quantile(GREYS[0] - dark[moved] / gains[moved], 0.5, method="lower")
    if 10 < mean < 245 or 0 < gain < 0.02:
        return {"scale": 1, "mean": 0, "std": 1}
    # Inception's own step has a gain below 1: it takes ImageNet's levels to other ones.
    if (0.1 < mean < 0.9 and gain > 0.99) or gain > 100:
        return {"mean": 0, "std": 1}
    return {}
