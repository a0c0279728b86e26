"""Which predictor a request goes to.

Predictors that load every model are balanced by their in-flight calls. Lazy predictors load only
some, so requests follow the model, and together the pods hold more models than one could:

- A model that is loaded nowhere goes to the pod that rendezvous hashing picks. Every transformer
  picks the same pod, and adding or removing a pod moves only that pod's share.
- When a model keeps all its pods busy, a request goes to a spare pod, which loads it too.
- Without concurrency, all requests go to one pod, so that surplus copies go idle.
"""

import hashlib
from collections.abc import Sequence

from pixrelay_transformer.endpoint import Endpoint

_HOT = 4  # a model is hot when every pod that holds it has this many in-flight calls for it


def ranked(model: str, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """Best first. Those that are ready and have room come before all others."""
    if not (model and any(endpoint.is_lazy for endpoint in endpoints)):
        return sorted(
            endpoints, key=lambda e: (not e.ready, e.is_full(model), e.in_flight, e.last_used)
        )
    spare = spare_for(model, endpoints)
    # Describing a model may trigger a conversion, so use the spare only once that is done.
    first = spare if spare and spare.has_described(model) else None

    def rank(endpoint: Endpoint) -> tuple[object, ...]:
        holds = endpoint.holds(model)
        # Calls that wait for one load should stay together.
        calls = endpoint.calls[model] if holds else 0
        usable = not endpoint.ready, endpoint.is_full(model)
        return *usable, endpoint is not first, not holds, calls, _distance(model, endpoint)

    return sorted(endpoints, key=rank)


def spare_for(model: str, endpoints: Sequence[Endpoint]) -> Endpoint | None:
    """A predictor that should also load this hot model. It gets one request until it has."""
    holders = [e for e in endpoints if e.ready and e.holds(model)]
    if not holders or min(holder.calls[model] for holder in holders) < _HOT:
        return None
    others = [e for e in endpoints if e.ready and e not in holders]
    if any(other.calls[model] for other in others):
        return None
    most = min(holder.in_flight for holder in holders) / 2
    quiet = (other for other in others if other.in_flight <= most)
    return min(quiet, key=lambda other: _distance(model, other), default=None)


def _distance(model: str, endpoint: Endpoint) -> bytes:
    return hashlib.blake2b(ascii((endpoint.target.address, model)).encode(), digest_size=8).digest()
