"""The files that hold an ONNX model's weights, which its digest and its cache key must cover."""

import numpy as np
import onnx
import pytest

from pixrelay.settings import ModelSettings
from pixrelay_predictor.formats import format_of
from pixrelay_predictor.loading.specs import model_specs


@pytest.mark.parametrize("length", [1, 127, 128, 255])
def test_a_name_of_any_length_is_found(tmp_path, length):
    weights = onnx.numpy_helper.from_array(np.ones(1024, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weights]))
    file, name = tmp_path / "net.onnx", "w" * length
    onnx.save(model, file, save_as_external_data=True, location=name)
    (spec,) = model_specs(ModelSettings(model=(str(file),)))
    assert [*format_of(spec.location).files(spec).weights] == [file, tmp_path / name]
