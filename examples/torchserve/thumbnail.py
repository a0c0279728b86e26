import io

from PIL import Image
from ts.utils.util import PredictionException


class Thumbnail:
    """A custom handler that answers with an image, and has no model at all."""

    def initialize(self, context):
        self.side = context.model_yaml_config["handler"]["side"]

    def handle(self, data, context):
        return [self.shrink(row, index, context) for index, row in enumerate(data)]

    def shrink(self, row, index, context):
        side = int(row.get("side", self.side))
        if not 1 <= side <= 1024:
            raise PredictionException("side must be from 1 to 1024", 422)
        image = Image.open(io.BytesIO(row.get("data") or row.get("body")))
        context.set_response_header(index, "X-Original-Size", f"{image.width}x{image.height}")
        context.set_response_content_type(index, "image/png")
        image.thumbnail((side, side))
        image.convert("RGB").save(file := io.BytesIO(), "PNG")
        return file.getvalue()
