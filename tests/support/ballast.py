"""The model `colours`, with weights of a chosen size that change none of its answers."""

import shutil
from dataclasses import replace

import numpy as np

from pixrelay_predictor.openvino import folder as folders
from tests.support.colours import write_colours


def write_heavy(folder, mib, **how):
    import openvino as ov
    from openvino import opset13 as ops

    light = write_colours(folder.with_name(f".{folder.name}"), **how)
    conversion = folders.read(light).conversion
    logits = conversion.graph.get_results()[0].input_value(0)
    weights = np.random.default_rng(0).random((768, mib * 1024 // 3), np.float32)
    products = ops.matmul(ops.tile(logits, [1, 256]), weights, False, False)
    same_for_each_class = ops.reduce_mean(ops.tanh(products), [1], keep_dims=True)
    graph = ov.Model([ops.add(logits, same_for_each_class)], conversion.graph.get_parameters())
    folder.mkdir()
    folders.write(replace(conversion, graph=graph, rewrites=()), "colours", folder)
    shutil.rmtree(light)
    return folder
