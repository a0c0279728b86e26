"""MLServer, one runtime: POST /v2/models/m/infer with base64 BYTES. WORKERS=0 is in-process."""

import base64
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":  # write the two settings files, then become `mlserver start`
    port = int(os.environ["PORT"])
    server = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": port + 1,
        "metrics_endpoint": None,
        "debug": False,
        "gzip_enabled": False,
        "parallel_workers": int(os.environ["WORKERS"]),
    }
    Path("settings.json").write_text(json.dumps(server))
    model = {"name": "m", "implementation": "mlserver_app.Classifier"}
    Path("model-settings.json").write_text(json.dumps(model))
    cli = Path(sys.executable).with_name("mlserver")
    os.execv(cli, [cli, "start", "."])

import torch
from common import load_model, to_tensor, top5
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Classifier(MLModel):
    async def load(self):
        self.model = load_model()
        return True

    async def predict(self, payload):
        batch = torch.stack([to_tensor(base64.b64decode(d)) for d in payload.inputs[0].data])
        scores, classes = top5(self.model, batch)
        outputs = [
            NumpyCodec.encode_output("scores", scores),
            NumpyCodec.encode_output("classes", classes),
        ]
        return InferenceResponse(model_name=self.name, outputs=outputs)
