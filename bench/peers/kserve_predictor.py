"""KServe's predictor: tensors or the image in, the top 5 out."""

import kserve
import numpy as np
import torch
from common import load_model, rows, to_tensor, top5
from kserve import InferOutput, InferRequest, InferResponse
from kserve.utils.utils import generate_uuid
from kserve_common import serve


class Predictor(kserve.Model):
    def load(self):
        self.model = load_model()
        self.ready = True

    def predict(self, payload, headers=None):
        if isinstance(payload, InferRequest):
            scores, classes = top5(self.model, torch.from_numpy(payload.inputs[0].as_numpy()))
            outputs = [
                InferOutput("scores", list(scores.shape), "FP32", scores.ravel().tolist()),
                InferOutput("classes", list(classes.shape), "INT64", classes.ravel().tolist()),
            ]
            return InferResponse(payload.id or generate_uuid(), self.name, outputs)
        if isinstance(payload, bytes):
            batch = to_tensor(payload)[None]
        else:
            arrays = [np.asarray(i["data"], np.float32) for i in payload["instances"]]
            batch = torch.from_numpy(np.stack(arrays))
        return {"predictions": rows(*top5(self.model, batch))}


if __name__ == "__main__":
    model = Predictor("m")
    model.load()
    serve(model)
