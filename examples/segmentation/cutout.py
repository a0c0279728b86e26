"""A hook that answers with a picture: the photo, with one class made transparent."""

import io

from PIL import Image

import pixrelay


class Preprocess:
    def preprocess(self, body, state, collect_custom_statistics_fn=None):
        state["photo"] = body
        return body

    def postprocess(self, data, state, collect_custom_statistics_fn=None, *, request):
        unwanted = request.options.get("without", "3")
        if not unwanted.isdecimal():
            raise pixrelay.BadInputError("without: expected the index of a class")
        (image,) = request.images
        photo = image.open(state["photo"])
        photo.putalpha(Image.fromarray(image.mask(data[0].argmax(0) != int(unwanted))))
        photo.save(file := io.BytesIO(), "PNG")
        return pixrelay.Response(file.getvalue(), "image/png")
