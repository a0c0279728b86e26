"""Writes model folders that need no torch: a predictor starts from them in a second.

The model `colours` names an image's strongest channel. Its weights, recipe and labels can each be
turned, so that any mix of two versions names the wrong colour.
"""

import json
import sys
import zlib

import numpy as np

PRIMARIES = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def _openvino():
    sys.modules["openvino_telemetry"] = None
    import openvino as ov
    from openvino import opset13 as ops

    return ov, ops


def write_colours(folder, *, channels="RGB", order=(0, 1, 2), size=8):
    """Class `n` is the colour `order[n]`, found wherever `channels` puts it."""
    _, ops = _openvino()
    images = ops.parameter([-1, 3, size, size], np.float32)
    planes = [channels.index("RGB"[colour]) for colour in order]
    logits = ops.gather(ops.reduce_mean(images, [2, 3]), planes, 1)
    labels = [list(PRIMARIES)[colour] for colour in order]
    about = {"name": "colours", "task": "classification", "labels": labels}
    return _write(folder, images, {"output-0": logits}, about, channels=channels)


def write_quarters(folder, size=8):
    """An embedder: a vector holds each channel's mean in each quarter of the image."""
    _, ops = _openvino()
    images = ops.parameter([-1, 3, size, size], np.float32)
    quarters = ops.reshape(images, [-1, 3, 2, size // 2, 2, size // 2], False)
    vectors = ops.reshape(ops.reduce_mean(quarters, [3, 5]), [-1, 12], False)
    return _write(folder, images, {"embedding": vectors}, {"name": "quarters", "task": "embedding"})


def write_patches(folder, size=64, *, has_details=False, **recipe):
    """A detector: it gives one box for each primary colour, round all the pixels of that colour.

    A box scores by its colour's purity, so a patch that resizing has blurred away is not found.
    With details, a box's mask fills it, and its two keypoints are its corners.
    """
    _, ops = _openvino()

    def floats(values):
        return ops.constant(np.array(values, np.float32))

    images = ops.parameter([-1, 3, size, size], np.float32)
    others = ops.reduce_sum(images, [1], True) - images
    purity = (images - others * floats(0.5)) / floats(255)
    inside = ops.convert(ops.greater(purity, floats(0.5)), np.float32)
    steps = range(1, size + 1)
    lines = [ops.reduce_max(inside, [axis]) for axis in (2, 3)]
    stops = ops.concat([ops.reduce_max(each * floats(steps), [2], True) for each in lines], 2)
    from_ends = [ops.reduce_max(each * floats(steps[::-1]), [2], True) for each in lines]
    starts = ops.minimum(floats(size) - ops.concat(from_ends, 2), stops)
    scores = ops.clamp(ops.reduce_max(purity, [2, 3]), 0, 1) * floats([0.99, 0.98, 0.97])
    outputs = {
        "boxes": ops.concat([starts, stops], 2),
        "scores": scores,
        "labels": scores * floats(0) + floats([0, 1, 2]),
    }
    if has_details:
        boxes = outputs["boxes"]
        corners = ops.reshape(boxes, [-1, 3, 2, 2], False)
        outputs |= {
            "box_masks": corners * floats(0) + floats(1),
            "mask_boxes": boxes * floats(1),
            "keypoints": ops.gather(corners, [0, 1, 1], 3),
            "keypoints_scores": ops.reduce_max(corners, [3]) * floats(0) + floats(5),
        }
    about = {"name": "patches", "task": "detection", "labels": list(PRIMARIES)}
    return _write(folder, images, outputs, about, **recipe)


def _write(folder, images, outputs, about, **recipe):
    ov, _ = _openvino()
    folder.mkdir(parents=True)
    model = ov.Model([*outputs.values()], [images])
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)

    def spec(name, node):
        sizes = [each.get_length() for each in [*node.get_output_partial_shape(0)][1:]]
        return {"name": name, "dtype": "FP32", "shape": [-1, *sizes]}

    inputs = [spec("input-0", images)]
    contract = {"inputs": inputs, "outputs": [spec(*each) for each in outputs.items()]}
    _, *shape = inputs[0]["shape"]
    graph = {"quantization": None, "batches": True, "sample_shapes": [[1, *shape]]}
    as_they_are = {"mode": "squash", "scale": 1, "mean": 0, "std": 1}
    manifest = {
        "version": 1,
        "made_with": {},
        "crc32": {file.name: zlib.crc32(file.read_bytes()) for file in folder.iterdir()},
        "graph": graph | contract,
        "recipe": {"size": shape[-1], **as_they_are, **recipe},
        "labels": None,
    }
    (folder / "pixrelay.json").write_text(json.dumps(manifest | about | contract))
    return folder
