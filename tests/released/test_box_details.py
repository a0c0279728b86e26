"""Masks and keypoints over every hop, also through the last release's transformer."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.predictor import detectors
from tests.predictor.test_box_details import POSE, yolo_details
from tests.predictor.test_detectors import V8, with_metadata
from tests.support import services
from tests.support.requests import b64, ok
from tests.support.spatial import assert_same_details, details_apart, photos


@pytest.mark.large
def test_an_optimized_folder_and_an_export_answer_alike_everywhere(tmp_path, released):
    modules = {"seg": detectors.YoloSeg(), "pose": detectors.YoloPose()}
    files = {}
    for name, about in (("seg", {"task": "segment"}), ("pose", POSE)):
        (folder := tmp_path / name).mkdir()
        files[name] = with_metadata(folder, "onnx", modules[name], V8 | about)
    (album := tmp_path / "photos").mkdir()
    for index, (file, _) in enumerate(photos(*((200 + 20 * n, 200) for n in range(8)))):
        (album / f"{index}.jpg").write_bytes(file)
    flags = "--calibration", album, "--min-agreement", 1, "--output", tmp_path / "built"
    done = services.run("optimize", "--model", files["seg"], *flags)
    assert done.returncode == 0, done.stderr
    assert "with the same mask or keypoints" in done.stdout + done.stderr

    pictures = photos((256, 128), (192, 96))
    body = {"instances": [{"b64": b64(file)} for file, _ in pictures]}
    served = files | {"built": tmp_path / "built"}
    models, of_built = [f"--model={name}={file}" for name, file in served.items()], []
    with ExitStack() as stack:
        predictor = stack.enter_context(services.running("predictor", *models))
        fronts = [*stack.enter_context(services.every_front(predictor)).values()]
        old = services.transformer_for(predictor, "grpc-v2", env=released)
        for front in [*fronts, stack.enter_context(old)]:
            for name, module in modules.items():
                reply = front.http.post(f"/v1/models/{name}:predict?threshold=0.1", json=body)
                for entries, (_, picture) in zip(ok(reply)["predictions"], pictures, strict=True):
                    assert_same_details(entries, yolo_details(module, picture), picture.size)
            reply = front.http.post("/serve/built?threshold=0.1", content=pictures[0][0])
            of_built.append(ok(reply))
    assert of_built == of_built[:1] * 5
    picture = pictures[0][1]
    overlaps, _ = details_apart(of_built[0], yolo_details(modules["seg"], picture), picture.size)
    assert np.median(overlaps) > 0.95  # it may be in INT8
