"""LitServe, one stage: POST /predict with {"image": "<base64>"}."""

import base64

import litserve
from common import PORT, WORKERS, load_model, rows, to_tensor, top5


class Classifier(litserve.LitAPI):
    def setup(self, device):
        self.model = load_model()

    def decode_request(self, request):
        return to_tensor(base64.b64decode(request["image"]))

    def predict(self, x):
        return rows(*top5(self.model, x[None]))[0]

    def encode_response(self, output):
        return output


if __name__ == "__main__":
    litserve.LitServer(Classifier(), accelerator="cpu", workers_per_device=WORKERS).run(
        host="127.0.0.1",
        port=PORT,
        num_api_servers=1,
        log_level="warning",
        generate_client_file=False,
    )
