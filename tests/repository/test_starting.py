"""What a new predictor does with a faulty repository. test_policy.py has more cases."""

import os

import pytest

from pixrelay.errors import StartupError
from tests.repository.in_process import in_a_loop, predictor
from tests.repository.support import add_version
from tests.support.services import run


@pytest.fixture
def models(tmp_path):
    """Versions 2 and 3 of `colours` load, and version 1 is broken."""
    (add_version(tmp_path, 1) / "model.xml").write_text("")
    for version in (2, 3):
        add_version(tmp_path, version)
    return tmp_path


async def refusal(models, control="none", **settings):
    with pytest.raises(StartupError) as raised:
        async with predictor(models, control, **settings):
            pass
    return str(raised.value)


def test_check_fails_where_a_canary_would_take_over_from_a_broken_version(models):
    (models / "colours/config.yaml").write_text("traffic: {1: 99, 2: 1}")
    done = run("check", "--model-repository", models)
    assert done.returncode == 1
    assert "colours/1 is damaged" in done.stderr.splitlines()[-1]
    assert "version 1 has the largest share" in done.stderr.splitlines()[-1]


@in_a_loop
async def test_a_smaller_share_of_a_broken_or_missing_version_goes_to_the_largest(models):
    (models / "colours/config.yaml").write_text("traffic: {1: 20, 2: 60, 3: 10, 4: 10}")
    async with predictor(models, "none") as pod:
        assert (await pod.info()).traffic == {"2": 90, "3": 10}


@in_a_loop
async def test_the_newest_version_that_loads_serves(models):
    add_version(models, 10)
    (add_version(models, 11) / "model.xml").unlink()
    async with predictor(models, "none") as pod:
        assert await pod.answers_as(10)
        assert (await pod.reason("colours", "11")).startswith("can't load colours: colours/11")


@in_a_loop
async def test_one_broken_model_stops_the_start_unless_the_flag_allows_it(models):
    (add_version(models, 1, "other") / "model.xml").write_text("")
    said = await refusal(models)
    assert "can't serve other" in said and "--exit-on-error false" in said
    async with predictor(models, "none", exit_on_error=False) as pod:
        assert await pod.loaded() == {"colours"}


@in_a_loop
async def test_a_folder_that_is_no_model_does_not_stop_the_start(models):
    (models / "notes").mkdir()
    (models / "notes/a.txt").write_text("Version 3 is the best.")
    async with predictor(models, "none") as pod:
        assert await pod.answers_as(3)


@in_a_loop
async def test_a_folder_that_cannot_be_listed_may_be_a_model_and_stops_the_start(
    models, monkeypatch
):
    def scandir(path, real=os.scandir):  # permissions don't stop root
        if str(path).endswith("/other/"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    add_version(models, 1, "other")
    monkeypatch.setattr(os, "scandir", scandir)
    assert "can't list other/: Permission denied" in await refusal(models)
    async with predictor(models, "none", exit_on_error=False) as pod:
        assert await pod.loaded() == {"colours"}


@pytest.mark.parametrize("file", ["config.yaml", "config.pbtxt"])
@in_a_loop
async def test_an_empty_config_beside_several_versions_stops_the_start(models, file):
    (models / "colours" / file).touch()
    (add_version(models, 1, "a_lone_version").parent / file).touch()  # this one loads first
    assert f"can't serve colours: colours/{file} is empty" in await refusal(models)


@pytest.mark.parametrize("control", ["none", "poll", "lazy"])
@in_a_loop
async def test_an_empty_repository_stops_the_start(tmp_path, control):
    assert "it has no NAME/VERSION" in await refusal(tmp_path, control)


@in_a_loop
async def test_a_missing_repository_or_model_stops_the_start(models):
    assert "No such file" in await refusal(models / "absent", "poll")
    assert "no model named 'a'" in await refusal(models, "explicit", load_model=("a",))
