"""What a new predictor does with a faulty repository. `check` starts as a predictor does."""

import pytest

from tests.repository.support import add_version
from tests.support.services import run


@pytest.fixture
def models(tmp_path):
    """Versions 2 and 3 of `colours` load, and version 1 is broken."""
    (add_version(tmp_path, 1) / "model.xml").write_text("")
    for version in (2, 3):
        add_version(tmp_path, version)
    return tmp_path


def check(models, *flags):
    done = run("check", "--model-repository", models, *flags)
    done.titles = [line for line in done.stdout.splitlines() if not line.startswith(" ")]
    return done


@pytest.mark.parametrize("traffic", ["{1: 99, 2: 1}", "{1: 50, 2: 50}"])
def test_a_canary_never_takes_over_from_a_broken_version(models, traffic):
    (models / "colours/config.yaml").write_text(f"traffic: {traffic}")
    done = check(models)
    assert done.returncode == 1
    assert "colours/1 is damaged" in done.stderr.splitlines()[-1]
    assert "version 1 has the largest share" in done.stderr.splitlines()[-1]


def test_a_smaller_share_of_a_broken_or_missing_version_goes_to_the_largest(models):
    (models / "colours/config.yaml").write_text("traffic: {1: 20, 2: 60, 3: 10, 4: 10}")
    assert check(models).titles == [
        "colours, version 3 (10% of the traffic)",
        "colours, version 2 (90% of the traffic)",
    ]


def test_one_broken_model_stops_the_start_unless_the_flag_allows_it(models):
    (add_version(models, 1, "other") / "model.xml").write_text("")
    done = check(models)
    assert done.returncode == 1
    assert "can't serve other" in done.stderr and "--exit-on-error false" in done.stderr

    done = check(models, "--exit-on-error", "false")
    assert (done.returncode, done.titles) == (0, ["colours, version 3 (100% of the traffic)"])


def test_a_folder_that_is_no_model_does_not_stop_the_start(models):
    (models / "notes").mkdir()
    (models / "notes/a.txt").write_text("Version 3 is the best.")
    assert check(models).returncode == 0


@pytest.mark.parametrize("file", ["config.yaml", "config.pbtxt"])
def test_an_empty_config_beside_several_versions_stops_the_start(models, file):
    (models / "colours" / file).touch()
    (add_version(models, 1, "a_lone_version").parent / file).touch()  # this one loads first
    done = check(models)
    assert done.returncode == 1
    assert f"can't serve colours: colours/{file} is empty" in done.stderr.splitlines()[-1]
