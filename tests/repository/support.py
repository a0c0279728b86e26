"""Repositories of the model `colours`, and callers who notice any mix of two versions."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import permutations

import onnx.parser

from tests.support.colours import PRIMARIES, write_colours
from tests.support.requests import b64, ok
from tests.support.theatre import pictures

IMAGES = pictures(PRIMARIES.values())
_ORDERS = [*permutations(range(3))]


def order_of(version):
    return _ORDERS[int(version) % len(_ORDERS)]


def add_version(repository, version, name="colours"):
    """Its recipe and labels differ from those of the version before."""
    how = {"order": order_of(version), "channels": ("RGB", "BGR")[version % 2]}
    return write_colours(repository / name / str(version), **how, size=8 + version // 3 % 2)


def write_onnx(file, graph="y = GlobalAveragePool(x)", constants="", **options):
    """A model of 8 x 8 images, written without torch."""
    text = f"g (float[n,3,8,8] x) => (float[n,3,1,1] y) {constants} {{ {graph} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    for tensor in model.graph.initializer:  # only raw data can be stored outside the file
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file, **options)


def answering_version(front, model="colours", copies=1):
    """Checks that the recipe, the weights and the labels were all that version's."""
    body = {"instances": [{"b64": b64(image)} for image in IMAGES * copies]}
    reply = front.http.post(f"/v1/models/{model}:predict", json=body)
    found = [(top["label"], top["index"]) for top, *_ in ok(reply)["predictions"]]
    order = order_of(version := reply.headers["x-model-version"])
    assert found == [(name, order.index(n)) for n, name in enumerate(PRIMARIES)] * copies
    return int(version)


@contextmanager
def steady_load(fronts):
    """Two callers on each front, one with many images. Yields the answers by version."""
    done, seen = threading.Event(), Counter()

    def repeat(front, copies):
        while not done.is_set():
            seen[answering_version(front, copies=copies)] += 1

    with ThreadPoolExecutor(2 * len(fronts)) as pool:
        callers = [pool.submit(repeat, front, copies) for front in fronts for copies in (1, 5)]
        try:
            yield seen
        finally:
            done.set()
            for caller in callers:
                caller.result()


def control(front, action, name="colours", **sent):
    return front.http.post(f"/v2/repository/models/{name}/{action}", **sent)


def index(front):
    entries = ok(front.http.post("/v2/repository/index"))
    return {f"{entry['name']}/{entry.get('version', '')}": entry for entry in entries}
