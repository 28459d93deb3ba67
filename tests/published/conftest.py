from tests.config.helpers import workplace  # noqa: F401
