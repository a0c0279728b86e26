from tests.support.stores import pauses, variables  # noqa: F401
