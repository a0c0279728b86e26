"""TorchServe, one custom handler: POST /predictions/m with the image."""

import os
import subprocess
import sys
from pathlib import Path

CONFIG = """\
inference_address=http://127.0.0.1:{0}
management_address=http://127.0.0.1:{1}
metrics_address=http://127.0.0.1:{2}
grpc_inference_address=127.0.0.1
grpc_management_address=127.0.0.1
grpc_inference_port={3}
grpc_management_port={4}
initial_worker_port={5}
disable_system_metrics=true
enable_metrics_api=false
number_of_gpu=0
async_logging=true
"""
LOGGING = """\
<Configuration><Appenders><Console name="o"/></Appenders>
<Loggers><Root level="warn"><AppenderRef ref="o"/></Root></Loggers></Configuration>
"""

if __name__ == "__main__":  # archive this file as the handler, then become `torchserve`
    port, workers, tools = int(os.environ["PORT"]), os.environ["WORKERS"], Path(sys.prefix, "bin")
    Path("m.yaml").write_text(f"minWorkers: {workers}\nmaxWorkers: {workers}\nmaxBatchDelay: 2\n")
    Path("config.properties").write_text(CONFIG.format(*range(port, port + 6)))
    Path("log4j2.xml").write_text(LOGGING)
    archive = ["--model-name=m", "--version=1", "--config-file=m.yaml", f"--handler={__file__}"]
    extra = f"--extra-files={Path(__file__).with_name('common.py')}"
    subprocess.run([tools / "torch-model-archiver", *archive, extra], check=True)
    start = ["--start", "--foreground", "--ncs", "--disable-token-auth", "--models=m=m.mar"]
    files = ["--model-store=.", "--ts-config=config.properties", "--log-config=log4j2.xml"]
    os.execv(tools / "torchserve", [tools / "torchserve", *start, *files])

import torch  # noqa: E402
from common import load_model, rows, to_tensor, top5  # noqa: E402

model = None


def handle(data, context):
    global model
    if data is None:
        model = load_model()
        return None
    return rows(*top5(model, torch.stack([to_tensor(r.get("data") or r["body"]) for r in data])))
