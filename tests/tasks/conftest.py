from tests.train.conftest import own_registry, train  # noqa: F401
