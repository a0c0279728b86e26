"""Which predictor a request goes to.

Predictors that hold every model are balanced by their calls in flight. Lazy ones hold only some,
so a model stays where it is loaded, and several pods hold more models than one could:

- A model that no predictor holds goes to its home, which rendezvous hashing chooses. Every
  transformer finds the same home, and a pod that comes or goes moves only its own share.
- A model that keeps its holders busy is tried on the next pod, which then holds it too.
- Requests that overlap no other go to one holder, so that a copy that is no longer needed idles.
"""

import hashlib
from collections.abc import Sequence

from pixrelay_transformer.endpoint import Endpoint

_HOT = 4  # calls in flight for one model, on each of its holders


def ranked(model: str, endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """Best first. Those that are ready and have room come before all others."""
    if not (model and any(endpoint.is_lazy for endpoint in endpoints)):
        return sorted(
            endpoints, key=lambda e: (not e.ready, e.is_full(model), e.in_flight, e.last_used)
        )
    spare = spare_for(model, endpoints)
    # Its description may take a conversion, which no request should wait for needlessly.
    first = spare if spare and spare.has_described(model) else None

    def rank(endpoint: Endpoint) -> tuple[object, ...]:
        holds = endpoint.holds(model)
        calls = endpoint.calls[model] if holds else 0  # those that wait for a load share it
        usable = not endpoint.ready, endpoint.is_full(model)
        return *usable, endpoint is not first, not holds, calls, _distance(model, endpoint)

    return sorted(endpoints, key=rank)


def spare_for(model: str, endpoints: Sequence[Endpoint]) -> Endpoint | None:
    """A predictor that should load this hot model too. It gets one request until it has."""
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
