"""KServe's transformer: v1 with base64 in. HOP is grpc-v2, v2 or v1; PREDICTOR is HOST:PORT."""

import base64
import os

import kserve
import numpy as np
from common import rows, to_tensor
from kserve import InferInput, InferRequest, PredictorConfig
from kserve_common import serve

HOP = os.environ["HOP"]
CONFIG = PredictorConfig(os.environ["PREDICTOR"], HOP)
# kserve 0.21.0 doesn't pass this to its workers: with two of them, every request would fail.
kserve.context.set_predictor_config(CONFIG)


class Transformer(kserve.Model):
    def preprocess(self, payload, headers=None):
        images = [base64.b64decode(i["image"]["b64"]) for i in payload["instances"]]
        batch = np.asarray([to_tensor(image).numpy() for image in images])
        if HOP == "v1":
            return {"instances": [{"data": t.tolist()} for t in batch]}
        tensor = InferInput("INPUT__0", list(batch.shape), "FP32")
        tensor.set_data_from_numpy(batch, binary_data=True)
        return InferRequest(self.name, [tensor])

    async def predict(self, payload, headers=None):
        if HOP != "v2":
            return await super().predict(payload, headers)
        # With binary tensors, kserve 0.21.0 sends two Content-Type headers and gets a 400.
        forwarded = {k: v for k, v in headers.items() if k == "x-request-id"}
        url = self.predictor_config.predictor_base_url
        return await self._http_client.infer(url, payload, self.name, forwarded)

    def postprocess(self, result, headers=None):
        if HOP == "v1":
            return result
        return {"predictions": rows(*(o.as_numpy() for o in result.outputs))}


if __name__ == "__main__":
    model = Transformer("m")
    model.ready = True
    serve(model, predictor_config=CONFIG)
