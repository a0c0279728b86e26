"""What to load and how to run it."""

import math
from dataclasses import dataclass

from pixrelay.tensors import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Reshape:
    name: str
    is_input: bool
    seen: Shape  # by callers
    own: Shape

    def __post_init__(self) -> None:
        if len({(math.prod(shape), shape.count(-1)) for shape in (self.seen, self.own)}) > 1:
            raise ValueError(f"{self.name}: {[*self.seen]} can't be reshaped to {[*self.own]}")

    def __call__(self, array: Array) -> Array:
        """The free sizes keep their order."""
        before, after = (self.seen, self.own) if self.is_input else (self.own, self.seen)
        free = (size for size, stated in zip(array.shape, before, strict=True) if stated == -1)
        return array.reshape([next(free) if size == -1 else size for size in after])
