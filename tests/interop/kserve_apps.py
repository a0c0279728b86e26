"""KServe's own servers, for KServe's environment: `kserve_apps.py PLAN`.

PLAN is JSON: each server's ports and, for a transformer, its hop and predictor. They are forked
from one process because importing kserve takes seconds.
"""

import base64
import io
import json
import multiprocessing
import sys

import kserve
import numpy as np
from kserve.errors import InvalidInput
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Predictor(kserve.Model):
    """Gives each image's mean colour, if the input is exactly the one that it wants."""

    def __init__(self, name, wants, *, publishes):
        super().__init__(name)
        self.wants, self.publishes, self.ready = wants, publishes, True

    def get_input_types(self):
        return [dict(zip(("name", "datatype", "shape"), self.wants, strict=True))] * self.publishes

    def get_output_types(self):
        return [{"name": "colour", "datatype": "FP32", "shape": [-1, 3]}] * self.publishes

    def predict(self, payload, headers=None):
        if isinstance(payload, dict):
            rows = [
                i["data"] if "data" in i else base64.b64decode(i["b64"])
                for i in payload["instances"]
            ]
            return {"predictions": self.colours(rows).tolist()}
        (tensor,) = payload.inputs
        if (tensor.name, tensor.datatype) != self.wants[:2]:
            raise InvalidInput(f"wanted {self.wants}, got {tensor.name} {tensor.datatype}")
        rows = tensor.as_numpy()
        # Over REST, KServe reads only UTF-8 as BYTES, so images come as base64.
        rows = [base64.b64decode(row) if isinstance(row, str) else row for row in rows]
        colours = self.colours(rows)
        output = kserve.InferOutput("colour", list(colours.shape), "FP32", colours.ravel().tolist())
        return kserve.InferResponse(payload.id or "1", self.name, [output])

    def colours(self, rows):
        if self.wants[1] == "BYTES":
            return np.float32([Image.open(io.BytesIO(row)).getpixel((0, 0)) for row in rows])
        batch, shape = np.float64(rows), self.wants[2]
        if any(wanted not in (-1, size) for wanted, size in zip(shape, batch.shape, strict=True)):
            raise InvalidInput(f"wanted {shape}, got {batch.shape}")
        return batch.mean((1, 2) if shape[-1] == 3 else (2, 3))


class Describer(Predictor):
    def predict(self, payload, headers=None):
        return {"predictions": [{"label": "cat", "box": [1, 2.5]} for _ in payload["instances"]]}


class Transformer(kserve.Model):
    """As in KServe's guide to image transformers, with its stock `predict`."""

    def preprocess(self, payload, headers=None):
        files = [io.BytesIO(base64.b64decode(i["image"]["b64"])) for i in payload["instances"]]
        pixels = np.float32([Image.open(file).resize((224, 224)) for file in files])
        batch = ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
        if self.predictor_config.protocol == "v1":
            return {"instances": [{"data": row.tolist()} for row in batch]}
        tensor = kserve.InferInput("INPUT__0", list(batch.shape), "FP32")
        tensor.set_data_from_numpy(batch, binary_data=payload["binary"])
        return kserve.InferRequest(self.name, [tensor])

    def postprocess(self, result, headers=None):
        if isinstance(result, dict):
            return result
        return {"predictions": result.outputs[0].as_numpy().tolist()}


def serve(ports, hop=None, predictor=None):
    config = kserve.PredictorConfig(predictor, hop) if hop else None
    if hop:
        models = [Transformer("tiny")]
        models[0].ready = True
    else:
        models = [
            Predictor("silent", ("input-0", "FP32", [-1, 3, 224, 224]), publishes=False),
            Predictor("picky", ("photo", "FP64", [-1, 3, 8, 8]), publishes=False),
            Predictor("half", ("pixel_values", "FP16", [-1, 3, 32, 32]), publishes=True),
            Predictor("frames", ("frames", "UINT8", [-1, 16, 16, 3]), publishes=True),
            Predictor("loose", ("x", "FP32", [-1, -1, -1, -1]), publishes=True),
            Predictor("files", ("file", "BYTES", [-1]), publishes=True),
            Describer("describer", ("x", "FP32", [-1, 3, 8, 8]), publishes=True),
        ]
    http_port, grpc_port = ports
    kserve.ModelServer(http_port, grpc_port, predictor_config=config).start(models)


if __name__ == "__main__":
    for server in json.loads(sys.argv[1]):
        multiprocessing.get_context("fork").Process(target=serve, kwargs=server).start()
