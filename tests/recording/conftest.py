from tests.support.stores import variables  # noqa: F401
