"""The keys that a config could have at a dotted path, according to the schema."""

from collections.abc import Sequence

from mstrain.config.catalogue import exact_schema
from mstrain.config.located import Entry, Location
from mstrain.config.merging import item_names
from mstrain.config.value_types import Schema

_ABSENT = Entry(None, Location(""))


class Navigator:
    def __init__(self, config: Entry) -> None:
        self._config, self._schema = config, exact_schema()

    def keys_under(self, path: Sequence[str]) -> list[str]:
        """Return the keys and cell names that may follow `path` in an override."""
        children = self._children(self._schema, self._config)
        for name in path:
            if name not in children:
                return []
            children = self._children(*children[name])
        return list(children)

    def homes(self) -> dict[str, str]:
        """Return the shortest dotted path of each key, leaving out the keys of cells."""
        homes: dict[str, str] = {}
        paths: list[tuple[str, ...]] = [()]
        for path in paths:
            for key in self.keys_under(path):
                if key != "type" and not key.isdigit():
                    homes.setdefault(key, ".".join((*path, key)))
                if len(path) < 2 and key not in ("network", "loss") and not key.isdigit():
                    paths.append((*path, key))
        return homes

    def _children(self, schema: Schema, entry: Entry) -> dict[str, tuple[Schema, Entry]]:
        if "$ref" in schema:
            schema = self._schema["$defs"][schema["$ref"].rpartition("/")[2]]
        found = {
            key: (inner, entry.get(key) or _ABSENT)
            for key, inner in schema.get("properties", {}).items()
        }
        layers = entry.get("layers") or entry
        if "items" in schema and isinstance(layers.value, list):
            named = zip(item_names(layers), layers.value, strict=True)
            found |= {name: (schema["items"], item) for name, item in named}
        for option in schema.get("anyOf", ()):
            found |= self._children(option, entry)
        chosen = _type_of(entry)
        for case in schema.get("allOf", ()):
            if chosen in ("", case["if"]["properties"]["type"]["const"].lower()):
                found = self._children(case["then"], entry) | found
        return found


def _type_of(entry: Entry) -> str:
    if isinstance(entry.value, list):
        return "sequential"
    named = entry.get("type") or entry
    return named.text.lower() if isinstance(named.value, str) else ""
