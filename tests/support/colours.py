"""Writes a model folder that needs no torch: a predictor starts from it in a second.

The model `colours` names an image's strongest channel. Its weights, recipe and labels can each be
turned, so that any mix of two versions names the wrong colour.
"""

import json
import sys
import zlib

import numpy as np

PRIMARIES = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def write_colours(folder, *, channels="RGB", order=(0, 1, 2), size=8):
    """Class `n` is the colour `order[n]`, found wherever `channels` puts it."""
    sys.modules["openvino_telemetry"] = None
    import openvino as ov
    from openvino import opset13 as ops

    images = ops.parameter([-1, 3, size, size], np.float32)
    planes = [channels.index("RGB"[colour]) for colour in order]
    logits = ops.gather(ops.reduce_mean(images, [2, 3]), planes, 1)
    folder.mkdir(parents=True)
    ov.save_model(ov.Model([logits], [images]), folder / "model.xml", compress_to_fp16=False)
    contract = {
        "inputs": [{"name": "input-0", "dtype": "FP32", "shape": [-1, 3, size, size]}],
        "outputs": [{"name": "output-0", "dtype": "FP32", "shape": [-1, 3]}],
    }
    graph = {"quantization": None, "batches": True, "sample_shapes": [[1, 3, size, size]]}
    as_they_are = {"mode": "squash", "scale": 1, "mean": 0, "std": 1}
    manifest = {
        "version": 1,
        "name": "colours",
        "made_with": {},
        "crc32": {file.name: zlib.crc32(file.read_bytes()) for file in folder.iterdir()},
        "graph": graph | contract,
        "task": "classification",
        "recipe": {"size": size, "channels": channels, **as_they_are},
        "labels": [list(PRIMARIES)[colour] for colour in order],
    }
    (folder / "pixrelay.json").write_text(json.dumps(manifest | contract))
    return folder
