"""Mosec, two stages: POST /inference with the image. PRE_WORKERS processes decode."""

import os

import numpy as np
import torch
from common import BATCH, PORT, WORKERS, env, load_model, rows, to_tensor, top5
from mosec import Server, Worker


class Preprocess(Worker):
    def deserialize(self, data):
        return data

    def forward(self, data):
        return to_tensor(data).numpy()


class Inference(Worker):
    def __init__(self):
        super().__init__()
        self.model = load_model()

    def forward(self, data):
        if BATCH > 1:
            return rows(*top5(self.model, torch.from_numpy(np.stack(data))))
        return rows(*top5(self.model, torch.from_numpy(data[None])))[0]


if __name__ == "__main__":
    os.environ.update(MOSEC_ADDRESS="127.0.0.1", MOSEC_PORT=str(PORT), MOSEC_LOG_LEVEL="warning")
    os.environ["MOSEC_TIMEOUT"] = "60000"  # ms; the default of 3 s is too short for ViT under load
    pre = env("PRE_WORKERS", 1)
    server = Server()
    server.append_worker(Preprocess, num=pre, env=[{"OMP_NUM_THREADS": "1"}] * pre)
    server.append_worker(Inference, num=WORKERS, max_batch_size=BATCH, max_wait_time=2)
    server.run()
