"""The parts of a torchvision detector that can be converted, and modules that replace them.

The rest of a detector selects boxes by the values of tensors, which a graph would freeze.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.torch_engine import named_outputs, to_array
from pixrelay_predictor.pytorch.box_pooling import BoxPooling

_KINDS = "box", "mask", "keypoint"
_POOLINGS = [f"roi_heads.{kind}_roi_pool" for kind in _KINDS]
BOX_HEADS = [f"roi_heads.{kind}_head" for kind in _KINDS]  # their rows are boxes, of one size
# One-stage detectors have `head`, and two-stage ones what follows it.
_PATHS = ("backbone", "head", "rpn.head", *BOX_HEADS)


def parts_of(detector: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By path. Each takes one argument: a tensor, or a list of feature maps."""
    modules = dict(detector.named_modules())
    return {path: modules[path] for path in _PATHS if path in modules}


def faster_pooling(detector: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By path, the replacements for a two-stage detector's RoI pooling."""
    modules = dict(detector.named_modules())
    paths = (path for path in _POOLINGS if BoxPooling.can_replace(modules.get(path)))
    return {path: BoxPooling(modules[path]) for path in paths}


def replace_parts(detector: torch.nn.Module, parts: Mapping[str, torch.nn.Module]) -> None:
    for path, part in parts.items():
        detector.set_submodule(path, part)


@contextmanager
def watching(
    parts: Mapping[str, torch.nn.Module], watch: Callable[[str, Any, Any], None]
) -> Iterator[None]:
    """Calls `watch` with each part's path, arguments and result, as the detector runs."""

    def hook(path: str, _: torch.nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
        watch(path, arguments, result)

    with ExitStack() as hooks:
        for path, part in parts.items():
            hooks.enter_context(part.register_forward_hook(partial(hook, path)))
        yield


def with_rows(pooled: torch.Tensor) -> torch.Tensor:
    """Where the detector found no box, noise stands in, as no rows would prove nothing."""
    if len(pooled):
        return pooled
    return torch.randn(2, *pooled.shape[1:], generator=torch.Generator().manual_seed(0))


def arrays_in(value: Any) -> Tensors:
    return {name: to_array(tensor) for name, tensor in named_outputs(value).items()}


def nesting_of(result: Any) -> Any:
    """The dicts and lists of a result, with None in place of each tensor."""
    return _filled(result, lambda: None)


def _filled(nesting: Any, leaf: Callable[[], Any]) -> Any:
    if isinstance(nesting, Mapping):
        return {key: _filled(value, leaf) for key, value in nesting.items()}
    if isinstance(nesting, list | tuple):
        return [_filled(value, leaf) for value in nesting]
    return leaf()


class HeadWithSeparateInputs(torch.nn.Module):
    """A head whose feature maps come as separate arguments, as a graph's inputs do."""

    def __init__(self, head: torch.nn.Module) -> None:
        super().__init__()
        self.head = head
        self.training = False

    def forward(self, *features: torch.Tensor) -> Any:
        return self.head([*features])


class OnEngine(torch.nn.Module):
    """Takes a part's place, and has an engine do its work on maps whose channels are last."""

    def __init__(self, engine: Engine, nesting: Any) -> None:
        super().__init__()
        self.engine, self.nesting = engine, nesting
        self.training = False

    def forward(self, argument: torch.Tensor | Sequence[torch.Tensor]) -> Any:
        # OpenVINO and torch take turns on the same cores: the lane's one, or all for a lone batch.
        alone = torch.get_num_threads() > 1
        maps = {name: array.transpose(0, 2, 3, 1) for name, array in arrays_in(argument).items()}
        outputs = map(torch.from_numpy, self.engine.run(maps, alone=alone).values())
        tensors = (each.permute(0, 3, 1, 2) if each.dim() == 4 else each for each in outputs)
        return _filled(self.nesting, partial(next, tensors))
