"""KServe's transformer: v1 with base64 in, and gRPC to PREDICTOR, which is HOST:PORT."""

import base64
import os

import kserve
import numpy as np
from common import rows, to_tensor
from kserve import InferInput, InferRequest, PredictorConfig
from kserve_common import serve

CONFIG = PredictorConfig(os.environ["PREDICTOR"], "grpc-v2")
# kserve 0.21.0 doesn't pass this to its workers: with two of them, every request would fail.
kserve.context.set_predictor_config(CONFIG)


class Transformer(kserve.Model):
    def preprocess(self, payload, headers=None):
        images = [base64.b64decode(i["image"]["b64"]) for i in payload["instances"]]
        batch = np.asarray([to_tensor(image).numpy() for image in images])
        tensor = InferInput("INPUT__0", list(batch.shape), "FP32")
        tensor.set_data_from_numpy(batch, binary_data=True)
        return InferRequest(self.name, [tensor])

    def postprocess(self, result, headers=None):
        return {"predictions": rows(*(o.as_numpy() for o in result.outputs))}


if __name__ == "__main__":
    model = Transformer("m")
    model.ready = True
    serve(model, predictor_config=CONFIG)
