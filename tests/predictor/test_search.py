"""The search of `optimize`, and what its folders do on another processor.

The models are FP32 folders that are built without torch, so that no test pays for a conversion.
"""

import json
import logging
import os
import re
import shlex
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from openvino import Model
from openvino import opset13 as ops
from PIL import Image

from pixrelay import TensorSpec
from pixrelay.cli.optimize import optimize
from pixrelay.errors import StartupError
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import Facts, Observed
from pixrelay.settings import ModelSettings
from pixrelay_predictor import loading
from pixrelay_predictor.loading.specs import model_specs
from pixrelay_predictor.openvino import folder
from pixrelay_predictor.openvino.conversion import Conversion
from pixrelay_predictor.openvino.tuning import has_bf16, has_vnni
from pixrelay_predictor.optimize.judge import Judge
from pixrelay_predictor.optimize.photos import Album
from pixrelay_predictor.optimize.sensitivity import Layers

RECIPE = Recipe(size=8, mode="squash", mean=0, std=1)
MIXES = np.random.default_rng(0).uniform(0.5, 1, (16, 3)).astype(np.float32) + np.eye(16, 3, 0, "f")
IMAGE = np.full((1, 3, 8, 8), 0.7, np.float32)


def mixed(x, mixes=MIXES):
    return ops.convolution(x, mixes[..., None, None], [1, 1], [0, 0], [0, 0], [1, 1])


def write_model(path, step=lambda x: ops.reduce_mean(mixed(x), [2, 3]), recipe=RECIPE, **stated):
    x = ops.parameter([1, *recipe.free_shape], np.float32)
    graph = Model([step(x)], [x])
    sizes = [-1 if n.is_dynamic else n.get_length() for n in graph.output(0).partial_shape]
    inputs = (TensorSpec("FP32", [-1, *recipe.free_shape], name="x"),)
    observed = Observed((TensorSpec("FP32", [-1, *sizes[1:]], name="y"),), batches=True)
    facts = Facts(inputs=inputs, recipe=recipe, observed=observed, **{"task": "raw", **stated})
    path.mkdir(parents=True)
    folder.write(Conversion(graph, facts, inputs, ((1, *recipe.sample_shape),)), "m", path)
    return path


def write_photos(path, count=40):
    path.mkdir()
    for index, colour in enumerate(np.random.default_rng(0).integers(0, 256, (count, 3)).tolist()):
        Image.new("RGB", (8, 8), tuple(colour)).save(path / f"{index}.png")
    return path


def optimized(model, output, *flags):
    arguments = map(str, ["--model", model, "--output", output, *flags])
    result = CliRunner().invoke(optimize, [*arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def load(path):
    return loading.load(*model_specs(ModelSettings(model=(str(path),))))


def answer(path, image=IMAGE):
    return load(path).engine.run({"x": image}, alone=False)["y"]


def judge_of(model, photos):
    loaded = load(model)
    return Judge(loaded.artifact.conversion, loaded.info, Album(str(photos)))


def retuned(path, **tuning):
    manifest = json.loads((file := path / folder.MANIFEST).read_text())
    file.write_text(json.dumps(manifest | {"tuning": manifest["tuning"] | tuning}))
    return path


def test_without_int8_it_writes_a_build_that_passes(tmp_path):
    model, photos = write_model(tmp_path / "m"), write_photos(tmp_path / "photos")
    report = optimized(model, tmp_path / "out", "--calibration", photos, "--min-agreement", 0.99)
    assert re.search(r"Build +Speed-up +Agreement", report)
    assert re.search(r"^INT8 for 100%, the rest FP32 +[\d.]+x +[01]\.\d+", report, re.M)
    assert bool(re.search(r"^BF16 +[\d.]+x", report, re.M)) == has_bf16()
    np.testing.assert_allclose(answer(tmp_path / "out"), answer(model), rtol=0.02)
    # No rounded build gives exactly FP32's numbers.
    report = optimized(model, tmp_path / "out", "--calibration", photos, "--min-agreement", 1)
    assert "Wrote m in FP32" in report
    np.testing.assert_array_equal(answer(tmp_path / "out"), answer(model))


def test_a_build_that_passes_only_on_the_photos_that_chose_it_is_not_written(tmp_path):
    model, photos = write_model(tmp_path / "m"), write_photos(tmp_path / "photos")
    for photo in [*Album(str(photos)).photos(RECIPE)][:20]:  # INT8 will be calibrated for the dark
        file = photos / photo.entry.path
        Image.open(file).point(lambda level: level // 8).save(file)
    with pytest.raises(StartupError, match="agrees too little"):
        optimized(model, tmp_path / "out", "--int8", "--calibration", photos)
    assert not (tmp_path / "out").exists()


def test_convolutions_are_offered_without_the_touchy_dense_layers_after_them(tmp_path):
    def convolutions_then_dense(x):
        x, random = mixed(x), np.random.default_rng(0)
        for _ in range(8):
            x = mixed(ops.relu(x), (np.eye(16) + random.normal(0, 0.05, (16, 16))).astype("f"))
        x = ops.transpose(ops.reshape(x, [1, 16, 64], False), [0, 2, 1])
        for _ in range(4):  # each magnifies its own rounding, and none that it is given
            gains = random.uniform(1, 2, 16).astype("f")
            x = x + (ops.matmul(x, np.diag(gains), False, False) - x * gains) * (100 * gains)
        return ops.reduce_mean(x, [1])

    model = write_model(tmp_path / "m", convolutions_then_dense)
    selections = Layers(judge_of(model, write_photos(tmp_path / "photos", 8))).safer_selections()
    assert max(len(units) for units in selections if not any(u.is_dense for u in units)) >= 8


def test_neither_the_photos_nor_their_answers_stay_in_memory(tmp_path):
    model = write_model(tmp_path / "m", mixed, Recipe(size=64, mode="squash"))
    photos = write_photos(tmp_path / "photos", 64)
    tracemalloc.start()
    judge = judge_of(model, photos)
    *_, score = judge.scores(judge.fp32, judge.held_out, "Trying")
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (score.photos, score.agreement.value) == (32, 1)
    assert kept < 8 * 16 * 64 * 64 * 4  # the outputs of eight photos


def test_a_video_among_the_photos_is_not_read(tmp_path):
    photos = write_photos(tmp_path / "photos", 4)
    for name, size in (("long.mp4", 1 << 30), ("short.mp4", 60 << 20)):
        with (photos / name).open("wb") as file:
            file.write(b"\0\0\0\x18ftypmp42")
            file.truncate(size)
    tracemalloc.start()
    found = [*Album(str(photos)).photos(RECIPE)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(found), peak < 32 << 20) == (4, True)


def test_what_a_killed_run_left_is_cleared_away(tmp_path):
    (draft := tmp_path / "out/.partial-killed").mkdir(parents=True)
    (draft / "model.bin").write_text("half")
    optimized(write_model(tmp_path / "m"), tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {*folder.FILES}


def test_a_users_folder_with_a_drafts_name_is_kept(tmp_path):
    model = write_model(tmp_path / "m")
    for output in (tmp_path / "out", model):
        (output / ".partial-results").mkdir(parents=True)
        (output / ".partial-results/notes.txt").write_text("precious")
    with pytest.raises(StartupError, match="did not write it"):
        optimized(model, tmp_path / "out")
    optimized(model, model)
    assert (model / ".partial-results/notes.txt").read_text() == "precious"


def test_an_output_that_cannot_be_written_is_refused_before_the_model_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="file is no writable folder"):
        optimized(tmp_path / "missing", tmp_path / "file/out")
    result = CliRunner().invoke(optimize, ["--output", "s3://models/m"])
    assert (result.exit_code, "give a local folder" in result.output) == (2, True)


def test_a_version_of_a_repository_is_optimized_with_its_config(tmp_path):
    version = write_model(tmp_path / "repository/paints/2")
    (version.parent / "config.yaml").write_text("recipe: {channels: BGR}\ntraffic: {2: 100}")
    (version / "config.yaml").write_text("recipe: {mean: 0.25}")
    optimized(version, tmp_path / "out")
    info = load(tmp_path / "out").info
    assert (info.name, info.recipe.channels, info.recipe.mean[0]) == ("paints", "BGR", 0.25)


def test_smaller_sizes_are_shown_and_written_only_when_asked_for(tmp_path):
    recipe = Recipe(size=(128, 256), mode="fit", mean=0, std=1)
    stated = {"task": "segmentation", "labels": ("red", "green", "blue"), "scores": "softmax"}
    halves = tmp_path / "photos"
    halves.mkdir()
    for index, pair in enumerate(np.random.default_rng(0).integers(0, 60, (8, 2, 3))):
        pixels = (pair + 180 * np.eye(3)[[index % 3, index % 3 - 1]]).astype(np.uint8)
        Image.fromarray(pixels.repeat(32, 0)[None].repeat(64, 0)).save(halves / f"{index}.png")
    model = write_model(tmp_path / "m", lambda x: mixed(x, np.eye(3, dtype="f")), recipe, **stated)
    report = optimized(model, tmp_path / "out", "--calibration", halves, "--recipe", "{std: 0.5}")
    flags = re.findall(r"(--recipe '.*') +speed-up [\d.]+x, agreement (?:0\.9|1\.0)", report)
    assert (len(flags), load(tmp_path / "out").info.recipe.size) == (2, (128, 256))
    optimized(model, tmp_path / "out", *shlex.split(flags[1]))
    written = load(tmp_path / "out").info.recipe
    assert (written.size, written.std[0]) == ((64, 128), 0.5)


@pytest.mark.parametrize(("rows", "runs"), [(1, [1] * 6), (4, [4, 2])])
def test_the_recorded_batch_shape_runs_with_no_trial(tmp_path, rows, runs):
    def rows_in_the_run(x):
        heavy = ops.tile(x, [1, 1, 256, 256])  # a light graph always runs row by row
        nothing = ops.reduce_min(ops.relu(ops.negative(ops.abs(ops.sin(heavy)))), [2, 3])
        return nothing + ops.convert(ops.gather(ops.shape_of(x), [0], 0), np.float32)

    model = load(retuned(write_model(tmp_path / "m", rows_in_the_run), rows=rows))
    model.start_tuning().join()
    got = model.engine.run({"x": IMAGE.repeat(6, 0)}, alone=False)["y"]
    assert got[:, 0].tolist() == np.repeat(runs, runs).tolist()


def test_a_folder_that_changes_after_it_was_checked_is_checked_again(tmp_path):
    model = write_model(tmp_path / "m")
    folder.read(model)
    weights = model / folder.WEIGHTS
    before = weights.stat()
    (other := model / "other").write_bytes(weights.read_bytes()[::-1])
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(weights)
    with pytest.raises(StartupError, match="does not match its checksum"):
        folder.read(model)


def on_avx2(root):
    """Runs in a process whose libraries may use neither VNNI nor BF16."""
    logging.basicConfig(stream=sys.stdout)
    with pytest.raises(StartupError, match=r"made for a processor with VNNI.*optimize"):
        load(root / "int8")
    np.testing.assert_array_equal(answer(root / "bf16"), answer(root / "m"))
    assert "Wrote m in FP32" in optimized(root / "bf16", root / "again")
    optimized(root / "m", root / "portable", "--int8", "--calibration", root / "photos")
    np.testing.assert_allclose(answer(root / "portable"), answer(root / "m"), rtol=0.02)


@pytest.mark.skipif(not has_vnni() or os.uname().machine != "x86_64", reason="needs x86's VNNI")
def test_a_folder_is_right_or_refused_on_a_processor_without_its_instructions(tmp_path):
    model, photos = write_model(tmp_path / "m"), write_photos(tmp_path / "photos")
    optimized(model, tmp_path / "int8", "--int8", "--calibration", photos)
    retuned(write_model(tmp_path / "bf16"), precision="BF16")
    assert (answer(tmp_path / "bf16") != answer(model)).any() == has_bf16()
    code = f"import pathlib, {__name__} as t; t.on_avx2(pathlib.Path({str(tmp_path)!r}))"
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    # The predictor's package switches OpenVINO's telemetry off, so it must come first.
    command = [sys.executable, "-c", f"import pixrelay_predictor; {code}"]
    done = subprocess.run(command, env=limited, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "tuned for BF16, which this processor lacks" in done.stdout
    np.testing.assert_allclose(answer(tmp_path / "portable"), answer(model), rtol=0.02)
