"""BentoML, one service: POST /predict with the image. THREADS is each worker's thread count."""

import bentoml
from PIL.Image import Image

with bentoml.importing():
    import common


@bentoml.service(
    workers=common.WORKERS,
    threads=common.env("THREADS", 1),
    metrics={"enabled": False},
    logging={"access": {"enabled": False}},
)
class Classifier:
    def __init__(self):
        self.model = common.load_model()

    @bentoml.api
    def predict(self, image: Image, /) -> dict:
        return common.rows(*common.top5(self.model, common.transform(image)[None]))[0]
