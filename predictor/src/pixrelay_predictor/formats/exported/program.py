"""An exported program as a module, with the inputs and batch sizes that it states."""

from pathlib import Path
from typing import Any

import torch
import torchvision  # noqa: F401  it registers operators that programs call, such as nms
from torch.export.passes import move_to_device_pass

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Facts
from pixrelay_predictor.engines.torch_engine import named_outputs
from pixrelay_predictor.pytorch import TorchModel

_ASSERT_DTYPE = torch.ops.aten._assert_tensor_metadata.default


class Program(torch.nn.Module):
    """Runs a program on flat inputs, however the original took its arguments."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.program = program
        self.graph_module: Any = program.module()
        self.training = False
        # Remove the assertions on each tensor's exported dtype, which would fail under --precision.
        graph = self.graph_module.graph
        for node in graph.find_nodes(op="call_function", target=_ASSERT_DTYPE):
            graph.erase_node(node)
        self.graph_module.recompile()

    def forward(self, *inputs: torch.Tensor) -> Any:
        args, kwargs = self.program.call_spec.in_spec.unflatten(inputs)
        return self.graph_module(*args, **kwargs)

    def train(self, mode: bool = True) -> "Program":
        return self  # the export fixed the mode, and its graph raises on `train` and `eval`


def load_program(location: str, device: str) -> TorchModel:
    with Path(location).open("rb") as file:  # given a path, torch insists on the suffix
        program = torch.export.load(file)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    examples: dict[str, torch.Tensor] = {}
    for name in signature.user_inputs:
        if not isinstance(value := values.get(name), torch.Tensor):
            raise StartupError(f"{location} takes {name!r}, and only tensors can be served")
        examples[str(name)] = value
    shapes = [list(example.shape) for example in examples.values()]
    results = [values.get(name) for name in signature.user_outputs]
    leading = [getattr(result, "shape", ())[:1] for result in results] + [s[:1] for s in shapes]
    # Sizes are compared as text: comparing a symbolic size would add a guard to the program.
    is_batch = len({str(list(size)) for size in leading}) == 1 and bool(leading[0])
    rows = shapes[0][0] if is_batch else None
    fixed = rows if isinstance(rows, int) and all(len(shape) > 1 for shape in shapes) else None

    inputs = tuple(
        TensorSpec(
            str(example.dtype).removeprefix("torch."),
            [size if isinstance(size, int) else -1 for size in example.shape],
            name=name if len(examples) > 1 else "",
        )
        for name, example in examples.items()
    )
    saved = named_outputs(program.example_inputs).values()
    return TorchModel(
        Program(program if device == "cpu" else move_to_device_pass(program, device)),
        Facts(inputs=inputs),
        is_saved_graph=True,
        example_shapes=tuple(tuple(tensor.shape) for tensor in saved),
        max_rows=_upper_bound(program, rows),
        fixed_rows=fixed,
    )


def _upper_bound(program: torch.export.ExportedProgram, size: Any) -> int | None:
    if not isinstance(size, torch.SymInt):
        return None
    bounds = program.range_constraints.get(size.node.expr)
    return int(bounds.upper) if bounds is not None and bounds.upper < 2**31 else None
