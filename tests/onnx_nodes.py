"""`make onnx-nodes`: loads each of ONNX's own node tests, and compares it with its expected output.

Arguments choose tests by a part of their name. A test that is refused is tried again with
`--engine openvino`, which must not answer wrongly either.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # a process with threads can't be forked safely

import logging
import multiprocessing.connection
import sys
import tempfile
import time
import warnings
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from pixrelay.errors import StartupError
from pixrelay.model.contract import conform_inputs
from pixrelay.process.cpus import cpu_count
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading import subprocess
from pixrelay_predictor.loading.specs import model_specs

# Modules of onnx.backend.test.case.node whose operators serve text, audio, training or sequences.
NOT_FOR_VISION = """
    adagrad adam ai_onnx_ml bernoulli blackmanwindow causal_conv_with_state flexattention
    groupedmatmul hammingwindow hannwindow image_decoder linear_attention melweightmatrix momentum
    negativeloglikelihoodloss optionalgetelement optionalhaselement regex_full_match sequence_map
    sequenceinsert softmax_cross_entropy_loss splittosequence stft string_concat string_split
    stringnormalizer tensorscatter tfidfvectorizer
"""
FORK = multiprocessing.get_context("fork")


def cases():
    """Those whose tensors the protocol can carry. An expanded one only repeats other operators."""
    node = import_module("onnx.backend.test.case.node")
    names = {path.stem for path in Path(node.__file__).parent.iterdir()} - {*NOT_FOR_VISION.split()}
    with warnings.catch_warnings(action="ignore"):
        for name in sorted(name for name in names if not name.startswith("_")):
            import_module(f"{node.__name__}.{name}")
    for case in node._NodeTestCases:
        inputs, outputs = case.data_sets[0]
        if inputs and "_expanded" not in case.name and all(map(_is_plain, [*inputs, *outputs])):
            yield case


def _is_plain(tensor):
    is_array = isinstance(tensor, np.ndarray | np.generic)
    return is_array and tensor.dtype.kind in "fiub" and tensor.dtype.isbuiltin == 1


def saved(case, file):
    """As in an export, sizes, axes and thresholds become constants. Returns the other inputs."""
    import onnx

    graph, feed = case.model.graph, {}
    for value, array in zip([*graph.input], map(np.asarray, case.data_sets[0][0]), strict=True):
        if not feed or (array.dtype.kind == "f" and array.ndim > 1):
            feed[value.name] = array
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            graph.input.remove(value)
    onnx.save(case.model, file)
    return feed


def outcome(file, feed, expected, engine):
    """The platform, `refused` or `wrong`, and a remark."""
    (spec,) = model_specs(ModelSettings(model=(str(file),), engine=engine))
    try:
        model = loading.load(replace(spec, run=replace(spec.run, cache_dir=None)))
    except StartupError as error:
        return "refused", str(error)
    outputs = model.engine.run(conform_inputs(feed, model.info.inputs), alone=False)
    for (name, got), wanted in zip(outputs.items(), map(np.asarray, expected), strict=True):
        if not _is_close(got, wanted):
            return "wrong", f"{name} is {got.shape} {got.ravel()[:4]} on {model.info.platform}"
    return model.info.platform, model.info.origins["engine"]


def _is_close(got, wanted):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    rounding = largest * (2e-3 if wanted.dtype == np.float16 else 1e-5)
    return np.allclose(got, wanted, rtol=1e-3, atol=max(rounding, 1e-7), equal_nan=True)


def _try(case, pipe):
    with tempfile.TemporaryDirectory() as folder:
        feed = saved(case, file := Path(folder, "model.onnx"))
        result, remark = outcome(file, feed, case.data_sets[0][1], "auto")
        asked = result == "refused" and outcome(file, feed, case.data_sets[0][1], "openvino")[0]
    pipe.send(("wrong" if asked == "wrong" else result, remark, asked))


def outcomes(chosen):
    """Each in a process of its own, which stands for a server."""
    waiting, running = [*reversed(chosen)], {}
    while waiting or running:
        while waiting and len(running) < cpu_count():
            ours, theirs = FORK.Pipe()
            process = FORK.Process(target=_try, args=(case := waiting.pop(), theirs))
            process.start()
            theirs.close()
            running[ours] = case, process
        for pipe in multiprocessing.connection.wait(running):
            case, process = running.pop(pipe)
            process.join()
            failure = "killed", f"status {process.exitcode}", False
            yield case.name, *(failure if process.exitcode else pipe.recv())
            pipe.close()


def _forked_child(pipe):
    """In place of `subprocess.start`, which would import the libraries again for each case."""
    (child := FORK.Process(target=subprocess.work_for, args=(pipe.fileno(),))).start()
    return SimpleNamespace(
        pid=child.pid,
        poll=lambda: child.exitcode,
        wait=lambda: child.join() or child.exitcode,
        kill=child.kill,
    )


def main():
    import_module("pixrelay_predictor.onnx.examination")
    import_module("pixrelay_predictor.analysis.onnx_preprocessing")
    logging.disable(logging.WARNING)
    subprocess.start = _forked_child
    parts, started = sys.argv[1:] or [""], time.monotonic()
    chosen = [case for case in cases() if any(part in case.name for part in parts)]
    counts = Counter(dict.fromkeys(("openvino", "onnxruntime", "refused", "wrong", "killed"), 0))
    unchecked = 0
    for name, result, remark, asked in outcomes(chosen):
        counts[result] += 1
        unchecked += asked == "openvino"
        print(f"{name:70} {result:12} {remark[:160]}", flush=True)
    minutes = (time.monotonic() - started) / 60
    print(f"{len(chosen)} tests, in {minutes:.0f} minutes: {dict(counts)}")
    print(f"{unchecked} of those refused are right with --engine openvino")
    return counts["wrong"] or counts["killed"] or not chosen


if __name__ == "__main__":
    sys.exit(bool(main()))
