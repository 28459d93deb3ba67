"""Parameter initializers, as a config describes them."""

from dataclasses import dataclass
from typing import Any, ClassVar

from mstrain.config.components import Component, Factory
from mstrain.config.located import Entry
from mstrain.config.value_types import Form, read_as
from mstrain.core.dtypes import Array
from mstrain.core.shapes import Shape
from mstrain.nn.initializers import BY_NAME, Init, Initializer


@dataclass(frozen=True, kw_only=True)
class InitializerSpec(Component, Initializer):
    """An initializer with arguments, such as `{type: normal, sigma: 0.02}`."""

    kind: ClassVar[str] = "initializer"

    @classmethod
    def types(cls) -> dict[str, Factory]:
        return {str(name): factory for name, factory in BY_NAME.items()}

    def draw(self, shape: Shape) -> Array:
        initializer: Initializer = self.build()
        return initializer.draw(shape)


def _read(entry: Entry) -> Any:
    return InitializerSpec.read(entry) if isinstance(entry.value, dict) else read_as(Init, entry)


INITIALIZER = Form(
    _read,
    lambda: {
        "anyOf": [InitializerSpec.form().schema(), {"type": "number"}],
        "title": "an initializer or a number",
    },
)
