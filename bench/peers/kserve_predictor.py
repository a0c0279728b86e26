"""KServe's predictor: tensors or the image in, the top 5 out."""

import kserve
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
        return {"predictions": rows(*top5(self.model, to_tensor(payload)[None]))}


if __name__ == "__main__":
    model = Predictor("m")
    model.load()
    serve(model)
