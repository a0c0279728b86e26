"""The service that runs a model. Nothing here is public."""

import os
import sys

# The libraries read these when they are imported, so they are set before any of them can be.
# OpenVINO reports usage over the network unless this import fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Idle OpenMP threads spin by default, on cores that the transformer and other pods need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
