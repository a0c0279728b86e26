"""A model as a torch module. Importing this package imports no framework."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pixrelay.model.facts import Facts

if TYPE_CHECKING:
    import torch

    from pixrelay_predictor.pytorch.text_tower import TorchTexts


@dataclass(frozen=True)
class TorchModel:
    module: "torch.nn.Module"  # in evaluation mode; takes its inputs by position
    facts: Facts  # only what the model states
    # A library's model is trusted. The user's own is checked for preprocessing and training mode.
    from_library: bool = False
    is_saved_graph: bool = False  # its mode and its loops were fixed when it was saved
    # An exported program knows the shapes that it was made with, and the rows that it admits.
    example_shapes: tuple[tuple[int, ...], ...] = ()
    max_rows: int | None = None
    fixed_rows: int | None = None
    # transformers branches on a mask's values only to skip work, and not at all during an export.
    branches_are_shortcuts: bool = False
    texts: "TorchTexts | None" = None  # the text encoder of a two-tower model
