"""A repository's metrics. Under `serve`, the transformer re-exports them by name prefix."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

FAULTS = Gauge(
    "pixrelay_repository_faults", "Configs and versions that could not be loaded.", ["model"]
)
STORE_ERRORS = Counter("pixrelay_store_errors", "Failed attempts to read the repository.")
LOADS = Counter("pixrelay_model_loads", "Versions that were loaded.", ["model"])
REFUSALS = Counter("pixrelay_model_refusals", "Loads refused for lack of memory.", ["model"])
EVICTIONS = Counter("pixrelay_model_evictions", "Unloads that made room for another.", ["model"])
LOADED = Gauge("pixrelay_models_loaded", "Models of the repository that are in memory.")
WAITED = Histogram(
    "pixrelay_model_load_wait_seconds", "Time that a request waited for a load.", buckets=_SECONDS
)
