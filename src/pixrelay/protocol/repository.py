"""Triton's model repository extension, the same over REST and gRPC."""

from collections.abc import Collection
from typing import Literal

from pixrelay.errors import BadInputError, quoted

Action = Literal["load", "unload"]
Index = list[dict[str, str]]  # each with a name and a state, and perhaps a version and a reason

READY, UNAVAILABLE, LOADING = "READY", "UNAVAILABLE", "LOADING"
UNLOADED = "unloaded"  # the reason given for a healthy version that isn't loaded
LAZY_LOADING = "lazy_loading"  # an extension in the metadata of a predictor that loads on demand


def check_parameters(names: Collection[str]) -> None:
    """Triton accepts a config and model files here. We refuse them, as they could run code."""
    if others := [name for name in names if name != "unload_dependents"]:
        raise BadInputError(
            f"parameter {quoted(others[0])} is refused: only what is in the repository is loaded"
        )
