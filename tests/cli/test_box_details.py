"""What `pixrelay predict` prints and draws for instance masks, keypoints, tiles and pipelines."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import pixrelay
from pixrelay.cli.drawing import Drawings
from pixrelay.cli.records import Csv, Record, Table
from tests.imaging.pictures import encode, exif
from tests.support.requests import ok
from tests.support.services import run
from tests.support.spatial import instance_mask


@pytest.fixture
def front(task_fronts):
    return task_fronts["transformer"]


@pytest.fixture
def photo(tmp_path):
    """Upright, it is 900 x 600 and grey."""
    (file := tmp_path / "in/a.jpg").parent.mkdir()
    file.write_bytes(encode(Image.new("RGB", (600, 900), "grey"), "JPEG", exif=exif(6)))
    return file


def record_of(front, name, photo, **options):
    with pixrelay.Client(front.url, name) as client:
        return Record(str(photo), client.predict(photo, **options))


def test_masks_and_keypoints_are_drawn_on_the_upright_photo(front, photo, tmp_path):
    flags = "--url", front.url, "--model", "figures", "--draw", tmp_path / "out"
    done = run("predict", photo, *flags)
    assert done.stdout.split() == [str(photo), "90.0%", "person"], done.stderr
    (entry,) = record_of(front, "figures", photo).answer
    drawn, mask = np.asarray(Image.open(tmp_path / "out/a.jpg.png"), int), instance_mask(entry)
    is_marked = np.abs(drawn - 128).max(2) > 9
    assert is_marked[mask].mean() > 0.999
    assert is_marked[~mask].mean() < 0.03  # the frame and the label
    points = {point["name"]: np.array([point["y"], point["x"]]) for point in entry["keypoints"]}
    edge = drawn[300, round(entry["box"]["xmin"]) + 1].tolist()

    def is_solid(*names):
        """At a keypoint, or halfway between two."""
        row, column = np.mean([points[name] for name in names], 0).round().astype(int)
        return drawn[row, column].tolist() == edge

    assert is_solid("nose")
    assert is_solid("left_knee", "left_ankle")
    assert not is_solid("right_ankle")  # its score is low
    assert not is_solid("right_knee", "right_ankle")
    assert not is_solid("left_knee", "right_knee")


def test_labels_do_not_cover_each_other(photo, tmp_path):
    box = {"xmin": 100, "ymin": 100, "xmax": 800, "ymax": 500}
    entries = [{"label": "a long name", "index": i, "score": 0.9, "box": box} for i in range(3)]
    Drawings(tmp_path / "out", [photo]).add(Record(str(photo), entries))
    counts = sorted(Image.open(tmp_path / "out/a.jpg.png").getcolors(1 << 16), reverse=True)
    assert [count > 3000 for count, _ in counts[:5]] == [True] * 4 + [False]  # with the photo's


def test_a_hooks_own_form_of_mask_is_refused_by_name(front, photo, tmp_path):
    (entry,) = record_of(front, "boxes", photo).answer
    with pytest.raises(pixrelay.BadInputError, match=r"a\.jpg got a mask or keypoints in a form"):
        Drawings(tmp_path / "out", [photo]).add(Record(str(photo), [entry | {"mask": "iVBOR"}]))


def test_a_pipelines_table_names_both_classes_and_its_csv_holds_it_all(front, photo):
    record = record_of(front, "named", photo)
    best = record.answer[0]["classes"][0]
    assert (
        Table(0).line(record).endswith(f"90.0% <b>left</b> ({best['label']} {best['score']:.0%})")
    )
    (row,) = csv.DictReader([Csv(1).header, Csv(1).line(record)])
    assert json.loads(row["prediction"]) == record.answer
    assert Table(0).line(record_of(front, "embedded", photo)).endswith("90.0% <b>left</b>")


def test_tiles_reach_a_pipeline_and_its_parquet_files(front, photo, tmp_path):
    query = "tile=600&overlap=0.1&threshold=0.2"
    expected = ok(front.http.post(f"/serve/embedded?{query}", content=photo.read_bytes()))
    assert len(expected) > 2
    options = (f"--{option}" for option in query.split("&"))
    flags = "--url", front.url, "--model", "embedded", "--output", f"{tmp_path}/out/"
    assert (done := run("predict", photo, *options, *flags)).returncode == 0, done.stderr
    (row,) = pq.read_table(tmp_path / "out").to_pylist()
    assert json.loads(row["prediction"]) == expected


def test_the_client_refuses_tiles_for_a_model_that_would_ignore_them(front, photo):
    with pytest.raises(pixrelay.BadInputError, match="tile: classes is no detector"):
        record_of(front, "classes", photo, tile=300)
