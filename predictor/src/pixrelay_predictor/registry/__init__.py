"""Which models and versions are loaded, and which of them a request gets."""

from pixrelay.settings import PredictorSettings
from pixrelay_predictor.registry.fixed import FixedRegistry
from pixrelay_predictor.registry.local import LocalRegistry
from pixrelay_predictor.registry.repository import RepositoryRegistry


def create(
    settings: PredictorSettings, is_behind_hook: bool = False, *, is_front: bool = False
) -> LocalRegistry:
    registry = (RepositoryRegistry if settings.model_repository else FixedRegistry)(settings)
    registry.is_front, registry.is_behind_hook = is_front, is_behind_hook
    return registry
