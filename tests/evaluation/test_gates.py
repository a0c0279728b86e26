"""`pixrelay evaluate` decides between two versions on labelled photos."""

import csv
import errno
import json
import os

import pytest

from tests.evaluation.shapes import write_photos, write_versions
from tests.evaluation.support import evaluate, fill
from tests.support.colours import PRIMARIES, write_colours
from tests.support.requests import png
from tests.support.seaweed import BUCKET, Seaweed, needs_seaweed
from tests.support.services import run, running

REFUSES = """
class Preprocess:
    def preprocess(self, body, state, collect):
        if body.endswith(b"hard"):
            raise ValueError("too hard")
        state["is_odd"] = body.endswith(b"odd")
        return body

    def postprocess(self, data, state, collect, *, answer):
        return [{"label": "red", "score": 1}] if state["is_odd"] else answer
"""
VERSIONS = {
    1: "",
    2: "",  # It numbers its classes differently.
    3: "recipe: {channels: BGR}",  # It takes red for blue, and blue for red.
    4: "labels: [red, green, '=1+1']",
    5: "preprocess: hook.py",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for version, config in VERSIONS.items():
        folder = root / f"colours/{version}"
        write_colours(folder, order=(2, 0, 1) if version == 2 else (0, 1, 2))
        if config:
            (folder / "config.yaml").write_text(config)
    (root / "colours/5/hook.py").write_text(REFUSES)
    (root / "colours/config.yaml").write_text("traffic: {1: 90, 2: 10, 3: 0, 4: 0, 5: 0}")
    write_colours(root / "other/1")
    for version, sixth in ((1, 0), (2, 1)):  # Only the first finds a sixth tag in a red photo.
        write_colours(root / f"tags/{version}", order=(0, 0, 0, 0, 0, sixth))
    (root / "tags/config.yaml").write_text(
        "{labels: [a, b, c, d, e, f], scores: sigmoid, traffic: {1: 100, 2: 0}}"
    )
    with running("serve", "--model-repository", root) as both:
        yield both.url


@pytest.fixture
def photos(tmp_path):
    return fill(tmp_path / "photos", {name: [rgb] * 15 for name, rgb in PRIMARIES.items()})


@pytest.fixture
def compare(server, photos):
    def versions(first, second, *flags):
        url, against = (f"{server}/v2/models/colours/versions/{n}" for n in (first, second))
        return evaluate(photos, "--url", url, "--against", against, *flags)

    return versions


def report(done):
    found = json.loads(done.stdout)
    found["values"] = [round(each["value"], 3) for each in found["comparisons"][0].values()]
    return found | {"notes": " ".join(found["notes"])}


def rows(file):
    with file.open(newline="") as lines:
        return [*csv.DictReader(lines)]


def test_a_better_version_passes_though_it_disagrees(compare):
    done = compare(3, 1, "--max-drop", 0, "--min-accuracy", 0.9, "--format", "json")
    found = report(done)
    assert (found["values"], found["verdict"], done.exit_code) == ([0.333, 1, 0.667], "above", 0)
    assert [round(each["value"], 3) for each in found["figures"]] == [0.333]  # the agreement
    assert found["classes"][0] == {"name": "green", "count": 15, "values": [1, 1]}
    assert {"truth": "red", "answer": "blue", "counts": [15, 0]} in found["confusions"]

    done = compare(3, 1, "--min-agreement", 0.9)
    assert (done.exit_code, "differs because it is better" in done.stdout) == (1, True)


def test_a_worse_version_fails_and_its_mistakes_are_listed(compare, tmp_path):
    file = tmp_path / "mistakes.csv"
    done = compare(1, 3, "--max-drop", 0.01, "--min-accuracy", 0.9, "--mistakes", file)
    assert done.exit_code == 1
    assert "--max-drop 0.01 fails. --against is worse than --url" in done.stdout
    assert "--min-accuracy 0.9 fails. The top-1 accuracy of --against is below" in done.stdout
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ["blue", "15", "1.000", "0.000", "-1.000"] in lines
    assert ["red", "blue", "0", "15"] in lines
    listed = [(r["truth"], r["answer"], r["mistake"], r["against_mistake"]) for r in rows(file)]
    assert listed[::15] == [
        ("blue", "blue", "", "blue taken for red"),
        ("red", "red", "", "red taken for blue"),
    ]


@pytest.mark.parametrize("folder", ["", "a"])
def test_agreement_sees_a_likely_class_beyond_the_top_five(server, tmp_path, folder):
    url, against = (f"{server}/v2/models/tags/versions/{n}" for n in (1, 2))
    photos = fill(tmp_path, {folder: [PRIMARIES["red"], PRIMARIES["blue"]]})
    done = evaluate(photos, "--url", url, "--against", against, "--format=json")
    assert [figure["value"] for figure in json.loads(done.stdout)["figures"]] == [0.5]


def test_min_accuracy_gates_a_lone_model(server, photos):
    def gate(least):
        done = evaluate(photos, "--url", server, "--model", "colours", "--min-accuracy", least)
        assert "traffic is split, so only version 1 was measured" in done.stdout
        return done.exit_code, done.stdout.splitlines()[-1]

    assert gate(0.9) == (0, "--min-accuracy 0.9 passes. The top-1 accuracy is at least 0.9.")
    assert gate(0.99)[0] == 1
    assert "Too few photos" in gate(0.99)[1]


def test_a_version_gains_nothing_by_refusing_hard_photos(compare, photos, tmp_path):
    for number in range(5):
        (photos / f"red/hard{number}.png").write_bytes(png("blue") + b"hard")
    (photos / "red/easy.png").write_bytes(png("red") + b"hard")
    (photos / "red/broken.png").write_bytes(png("red")[:60])
    done = compare(1, 5, "--max-drop", 0.5, "--format=json", "--mistakes", tmp_path / "m.csv")
    found = report(done)
    assert found["values"] == [round(each / 51, 3) for each in (46, 45, -1)]
    assert (found["failed"], found["verdict"], done.exit_code) == (7, "undecided", 1)
    assert "--against alone failed on 6 photos" in found["notes"]
    assert "Left out 1 photos that got no answer" in found["notes"]
    listed = rows(tmp_path / "m.csv")
    assert [row["against_mistake"][:9] for row in listed] == ["no answer"] * 7


def test_a_run_that_stops_passes_no_gate_and_keeps_the_earlier_mistakes(compare, photos, tmp_path):
    (photos / "red/odd.png").write_bytes(png("red") + b"odd")  # Its answer has no index.
    (file := tmp_path / "m.csv").write_text("an earlier list")
    done = compare(3, 5, "--max-drop", 0.5, "--min-accuracy", 0.5, "--mistakes", file)
    assert (done.exit_code, done.stdout.count("fails. A partial run decides nothing")) == (1, 2)
    assert (file.read_text(), len(rows(tmp_path / "m.1.csv"))) == ("an earlier list", 30)
    assert "Accuracy was not measured: an answer for" in compare(3, 5).stdout


def test_a_class_that_cant_be_listed_fails_the_gate(server, photos, monkeypatch):
    def scandir(folder, real=os.scandir):
        if str(folder).endswith("blue"):
            raise PermissionError(errno.EACCES, "Permission denied")  # Root ignores chmod.
        return real(folder)

    monkeypatch.setattr(os, "scandir", scandir)
    done = evaluate(photos, "--url", server, "--model", "colours", "--min-accuracy", 0.5)
    assert (done.exit_code, "blue: Permission denied" in done.output) == (1, True)


@pytest.mark.large
@needs_seaweed
def test_labelled_photos_may_lie_in_a_bucket(server, photos, tmp_path):
    for name in "notes.txt", "Thumbs.db", "labels.cache":
        (photos / "red" / name).write_text("no photo")
    (photos / "red/1.png").rename(photos / "red/frame.0001")
    (photos / "red/0.png").rename(photos / "red/no suffix")
    (tmp_path / "store").mkdir()
    with Seaweed(tmp_path / "store") as store:
        store.upload(photos, "val")
        urls = "--url", f"{server}/v2/models/colours/versions/3", "--against", server
        done = run("evaluate", f"s3://{BUCKET}/val/", *urls, "--format=json", env=store.variables)
    found = report(done)
    assert (found["values"], found["answered"], done.returncode) == ([0.333, 1, 0.667], 45, 0)


def test_a_class_that_a_version_lacks_counts_against_it(compare, photos, tmp_path):
    (photos / "blue/0.png").rename(photos / "blue/a;=1+1\n.png")
    (file := tmp_path / "m.csv").write_text("an earlier list")
    found = report(compare(1, 4, "--format", "json", "--mistakes", file))
    assert found["values"] == [1, 0.667, -0.333]
    assert "--against lacks the classes ['blue']" in found["notes"]
    last = rows(file)[-1]
    assert (last["path"].endswith(r"a;'=1+1\n.png"), last["against_answer"]) == (True, "'=1+1")
    assert {each.name for each in tmp_path.iterdir()} == {"photos", "m.csv"}


def test_numbered_folders_mean_the_first_versions_classes(compare, photos):
    for index, name in enumerate(PRIMARIES):
        (photos / name).rename(photos / str(index))
    assert report(compare(1, 2, "--format", "json"))["values"] == [1, 1, 0]
    assert "name the folders after labels" in compare(1, 4, "--max-drop", 0.1).output


def test_against_inherits_the_name_and_a_version_is_no_rival_to_itself(server, photos):
    url, again = f"{server}/v2/models/colours", server.replace("127.0.0.1", "localhost")
    done = evaluate(photos, "--url", f"{url}/versions/3", "--against", again, "--max-drop", 0)
    assert (done.exit_code, "against colours, version 1," in done.stdout) == (0, True)

    same = "--url", f"{url}/versions/1", "--against", again
    done = evaluate(photos, *same, "--max-drop", 0.5)
    assert (done.exit_code, "name two versions" in done.output) == (1, True)
    assert "compared with itself" in evaluate(photos, *same).stdout


def test_another_servers_only_model_may_have_another_name(server, photos, tiny_fronts):
    against = tiny_fronts["predictor"].url
    done = evaluate(photos, "--url", f"{server}/v2/models/other", "--against", against)
    assert (done.exit_code, f"at {against}, on 45 photos" in done.stdout) == (0, True)


@pytest.mark.parametrize("folder", ["", "monday"])
def test_without_labels_there_is_agreement_and_no_other_gate(compare, photos, tmp_path, folder):
    (photos / folder).mkdir(exist_ok=True)
    for number, file in enumerate([*photos.glob("*/*.png")]):
        file.rename(photos / folder / f"p{number}.png")
    done = compare(1, 2, "--min-agreement", 0.9)
    assert (done.exit_code, "Accuracy was not measured" in done.stdout) == (0, bool(folder))
    for flags in (("--max-drop", 1), ("--min-accuracy", 0), ("--mistakes", tmp_path / "m.csv")):
        done = compare(1, 2, *flags)
        assert (done.exit_code, "interval" in done.output) == (1, False)
        assert ("is no class" if folder else f"{flags[0]} needs labels") in done.output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--max-drop", "0.01"), "needs --against"),
        (("--min-accuracy", "nan"), "from 0 to 1"),
        (("--mistakes", "annotations.json"), "FILE.csv"),
        (("--mistakes", "no/such/folder.csv"), "writable folder"),
    ],
)
def test_a_bad_flag_is_refused_before_any_photo_is_sent(server, tmp_path, flags, cause):
    done = evaluate(tmp_path, "--url", server, *flags)
    assert (done.exit_code, cause in done.output) == (2, True)


@pytest.mark.large
def test_the_gate_chooses_between_briefly_trained_versions(tmp_path):
    write_versions(tmp_path / "models/shapes", steps=(25, 250, 260))
    many, few = write_photos(tmp_path / "many", 300), write_photos(tmp_path / "few", 20)
    with running("serve", "--model-repository", tmp_path / "models") as both:

        def gate(folder, *versions):
            url, against = (f"{both.url}/v2/models/shapes/versions/{n}" for n in versions)
            done = evaluate(folder, "--url", url, "--against", against, "--max-drop", 0.01)
            print(done.stdout)
            return done.exit_code, done.stdout.splitlines()[-1].split(". ")[1]

        assert gate(many, 1, 2) == (0, "--against is better than --url.")
        assert gate(many, 2, 1) == (1, "--against is worse than --url, by more than 0.01.")
        assert gate(few, 2, 3) == (
            1,
            "Too few photos to decide whether --against is at most 0.01 worse",
        )
