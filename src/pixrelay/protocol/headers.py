"""The headers that carry more than the protocols define. gRPC sends them as metadata."""

from collections.abc import Mapping

Headers = Mapping[str, str]  # with lower-case names

JSON_LENGTH = "inference-header-content-length"
REQUEST_ID = "x-request-id"
API_KEY = "x-api-key"
TIMEOUT = "x-request-timeout"  # seconds; gRPC has a deadline of its own
MODEL_VERSION = "x-model-version"
MODEL_DIGEST = "x-model-digest"
PIPELINE_MODELS = "x-pipeline-models"  # the two that answered, each as NAME/VERSION
IDENTIFIERS = (REQUEST_ID, "traceparent", "tracestate")  # of one request, in logs and traces

# From our transformer or client to a pixrelay server.
FINGERPRINT = "x-pixrelay-fingerprint"  # of the model that the request was prepared for
ANSWERS = "x-pixrelay-answers"  # reply with v1's answers, as one BYTES output of JSON
OPTIONS = "x-pixrelay-options"  # the request's options, as a query string
PLACEMENT = "x-pixrelay-placement"  # where the photo lies in the tensor, as JSON
# The photos are not new traffic, so their top scores aren't counted. The value is COUNTED, or the
# name of a recorded photo from a caller who replays a recording.
SEEN = "x-pixrelay-seen"
COUNTED = "counted"  # a transformer counts them
