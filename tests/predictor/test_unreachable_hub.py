import socket

from pixrelay.settings import DEFAULT_MODEL
from tests.support.services import running


def test_a_hub_that_refuses_gets_one_line_and_no_retries(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        with running("predictor", "--model", DEFAULT_MODEL, env=env, wait_for=None) as predictor:
            assert predictor.process.wait(120) == 1
            assert "hub did not give its config.json" in predictor.log
            assert "Retrying" not in predictor.log
