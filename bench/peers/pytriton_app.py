"""Triton through PyTriton: POST /v2/models/m/infer, BYTES input "image" of shape [N, 1]."""

import numpy as np
import torch
from common import BATCH, PORT, WORKERS, load_model, to_tensor, top5
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def instance():
    model = load_model()

    @batch
    def infer(image):
        scores, classes = top5(model, torch.stack([to_tensor(b) for b in image.ravel()]))
        return {"scores": scores, "classes": classes}

    return infer


if __name__ == "__main__":
    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=PORT,
        grpc_address="127.0.0.1",
        grpc_port=PORT + 1,
        allow_metrics=False,
        allow_sagemaker=False,
        allow_vertex_ai=False,
    )
    with Triton(config=config) as triton:
        triton.bind(
            "m",
            [instance() for _ in range(WORKERS)],
            inputs=[Tensor(name="image", dtype=bytes, shape=(1,))],
            outputs=[
                Tensor(name="scores", dtype=np.float32, shape=(-1,)),
                Tensor(name="classes", dtype=np.int64, shape=(5,)),
            ],
            config=ModelConfig(max_batch_size=BATCH),
        )
        triton.serve()
