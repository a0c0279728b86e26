"""What a server says about itself and its models, the same over REST and gRPC."""

from typing import Any

from pixrelay import __version__
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import groups

REPOSITORY = "model_repository"
SERVER_METADATA: dict[str, Any] = {
    "name": "pixrelay",
    "version": __version__,
    "extensions": [
        "binary_tensor_data",
        "classification",
        "model_configuration",
        REPOSITORY,
        groups.EXTENSION,
    ],
}


def model_config(info: ModelInfo, max_images: int) -> dict[str, Any]:
    """Triton's model configuration, which perf_analyzer, Ultralytics and others read."""
    batched = bool(info.inputs) and all(
        spec.shape[:1] == (-1,) for spec in (*info.inputs, *info.outputs)
    )

    def entry(spec: TensorSpec) -> dict[str, Any]:
        datatype = "STRING" if spec.dtype == "BYTES" else spec.dtype
        return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": spec.shape[batched:]}

    inputs = [entry(spec) | {"format": "FORMAT_NONE"} for spec in info.inputs]
    if info.recipe and inputs:
        inputs[0]["format"] = f"FORMAT_N{info.recipe.layout}"
    parameters = {"metadata": {"string_value": info.yolo_metadata}} if info.yolo_metadata else {}
    return {
        "name": info.name,
        "platform": info.platform,
        "backend": "pixrelay",
        # Clients take this for the largest request, and we split one that exceeds a batch.
        "max_batch_size": max(info.max_batch_size, max_images) if batched else 0,
        "input": inputs,
        "output": [entry(spec) for spec in info.outputs],
        "parameters": parameters,
    }
