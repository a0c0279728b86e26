"""What KServe's two services share."""

import logging
from functools import partialmethod

import kserve
from common import PORT, WORKERS
from kserve.protocol.rest.multiprocess.server import RESTServerProcess

logging.disable(logging.INFO)  # no other contestant logs every request
# kserve replaces a worker that is silent for 5 s, which importing torch or a pause can take.
RESTServerProcess.is_alive = partialmethod(RESTServerProcess.is_alive, timeout=3600)


def serve(model, **options):
    """On every interface, as kserve has no option to stop that. gRPC is on PORT + 1."""
    kserve.ModelServer(
        http_port=PORT, grpc_port=PORT + 1, workers=WORKERS, enable_latency_logging=False, **options
    ).start([model])
