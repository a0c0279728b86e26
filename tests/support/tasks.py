"""A small model for each task, shared by the tests of the pages and of other people's clients."""

import pytest

from tests.support.services import running, transformer_for

MODELS = {
    **dict.fromkeys(
        ("classes", "answered-classes", "namer"), "tests/support/tiny.py:NearestColour"
    ),
    **dict.fromkeys(("boxes", "hooked-boxes", "answered-boxes"), "tests/pages/models.py:TwoBoxes"),
    "finder": "tests/pages/models.py:TwoBoxes",
    "figures": "tests/pages/models.py:Figures",
    "crowd": "tests/pages/models.py:Crowd",
    **dict.fromkeys(("masks", "cutout"), "examples/segmentation/model.py:NearestColour"),
    **dict.fromkeys(("vectors", "hooked-vectors", "raw"), "tests/pages/models.py:Tokenised"),
}


def towers_folder(tmp_path_factory, family="Siglip"):
    """Shared by the whole run, so a test that changes it must make a copy."""
    from tests.support.towers import write_towers  # transformers is slow to import

    folder = tmp_path_factory.getbasetemp() / f"shared-{family}"
    return folder if folder.exists() else write_towers(folder, family)


@pytest.fixture(scope="session")
def task_fronts(tmp_path_factory):
    specs = MODELS | {"towers": towers_folder(tmp_path_factory)}
    models = (f"--model={name}={spec}" for name, spec in specs.items())
    settings = "--config=tests/support/tasks.yaml", "--engine=torch", "--max-images=8"
    with (
        running("predictor", *models, *settings) as predictor,
        transformer_for(predictor, "grpc-v2", "--max-images=8") as transformer,
    ):
        yield {"predictor": predictor, "transformer": transformer}


@pytest.fixture(params=["predictor", "transformer"])
def task_front(request, task_fronts):
    return task_fronts[request.param]
