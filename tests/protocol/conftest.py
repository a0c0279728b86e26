import pytest

from tests.support.services import HOPS, every_front, running

MODELS = ("Echo", "Tinted", "Corner", "Above", "Words", "Oracle")


@pytest.fixture(scope="module")
def zoo_fronts():
    models = [f"--model={name.lower()}=tests/protocol/models.py:{name}" for name in MODELS]
    with (
        running("predictor", "--engine", "torch", *models) as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def zoo(request, zoo_fronts):
    """The models of models.py, reached directly and through each hop in turn."""
    return zoo_fronts[request.param]
