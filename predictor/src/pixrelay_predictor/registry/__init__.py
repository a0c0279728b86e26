"""Which models and versions are loaded, and which of them a request gets."""

from pixrelay.settings import PredictorSettings
from pixrelay_predictor.registry.fixed import FixedRegistry
from pixrelay_predictor.registry.lazy import LazyRegistry
from pixrelay_predictor.registry.local import LocalRegistry
from pixrelay_predictor.registry.opener import Opener
from pixrelay_predictor.registry.repository import RepositoryRegistry


def create(
    settings: PredictorSettings, is_behind_hook: bool = False, *, is_front: bool = False
) -> LocalRegistry:
    opener = Opener(settings, is_front=is_front, is_behind_hook=is_behind_hook)
    if settings.model_control == "lazy":
        return LazyRegistry(settings, opener)
    return (RepositoryRegistry if settings.model_repository else FixedRegistry)(settings, opener)
