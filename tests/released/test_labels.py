"""The last release's transformer ignores `candidate_labels`, and would answer with a vector."""

import pytest

import pixrelay
from tests.support.balancer import Balancer
from tests.support.requests import png
from tests.support.services import transformer_for


def test_the_client_never_takes_an_old_pods_vector_for_classes(task_fronts, released):
    with (
        transformer_for(task_fronts["predictor"], "grpc-v2", env=released) as old,
        Balancer(task_fronts["transformer"].http_port) as address,
        pixrelay.Client(address.host, "towers") as client,
    ):
        (only,) = client.predict(png("red"), candidate_labels=["a shoe"])
        assert only["label"] == "a shoe"
        address.ports = [old.http_port]
        client.close()  # It connects anew, and still has the new pod's metadata.
        with pytest.raises(pixrelay.BadInputError, match="candidate_labels"):
            client.predict(png("red"), candidate_labels=["a shoe"])
