"""Ultralytics' `YOLO("http://...")`, which reads an export's metadata from Triton's config."""

import ast
import json

import pytest
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc.service_pb2 import ModelConfigResponse

from pixrelay.model.info import ModelInfo
from pixrelay.protocol import inference_pb2
from pixrelay.protocol.metadata import model_config
from tests.predictor.small_models import load
from tests.predictor.test_detectors import V8, yolo_file

pytestmark = pytest.mark.warm_starts
STORED = {
    "onnx": {key: str(value) for key, value in V8.items()},
    "torchscript": json.loads(json.dumps(V8)),
}


def config_of(model):
    """As tritonclient reads it over gRPC, from a transformer."""
    config = model_config(ModelInfo.from_metadata(model.info.to_metadata()), 8)
    sent = inference_pb2.ModelConfigResponse(config=config).SerializeToString()
    return MessageToDict(ModelConfigResponse.FromString(sent), preserving_proto_field_name=True)


@pytest.mark.parametrize("form", STORED)
def test_the_config_holds_the_metadata_also_from_the_cache(tmp_path, form):
    file = yolo_file(tmp_path, form, "yolov8", V8 | {"description": "trained on /home/me/a.yaml"})
    for _ in range(2):
        config = config_of(load(file, cache_dir=tmp_path / "cache"))["config"]
        assert ast.literal_eval(config["parameters"]["metadata"]["string_value"]) == STORED[form]


def test_an_export_that_is_served_at_one_size_is_not_called_dynamic(tmp_path):
    file = yolo_file(tmp_path, "torchscript", "yolov8", V8 | {"args": {"dynamic": True}})
    config = config_of(load(file, engine="torch"))["config"]
    assert config["input"][0]["dims"] == ["3", "192", "256"]
    metadata = ast.literal_eval(config["parameters"]["metadata"]["string_value"])
    assert metadata["args"] == {"dynamic": False}
