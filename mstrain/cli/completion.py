"""What the shell offers for our arguments. It reads configs, but never runs their plugins."""

from collections.abc import Callable, Iterable, Mapping
from os.path import expanduser
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

from mstrain.errors import UsageError


class _Suggested(click.types.StringParamType):
    """A parameter type that accepts any text and suggests some words."""

    def __init__(self, words: Callable[[click.Context, str], Iterable[str]]) -> None:
        self._words = words

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        words = self._words(ctx, incomplete)
        return [
            CompletionItem(word) for word in words if word.lower().startswith(incomplete.lower())
        ]


class _ConfigAndOverrides(_Suggested):
    """A parameter type that completes a config file first, and its keys after that."""

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        if not ctx.params.get("arguments"):
            return click.Path().shell_complete(ctx, param, incomplete)
        return super().shell_complete(ctx, param, incomplete)


def add_completion(command: click.Command) -> None:
    """Add completion to the arguments that click takes for plain text."""
    types = {
        ("init", "arguments"): _Suggested(_config_names),
        ("list", "names"): _Suggested(_kinds_and_types),
        ("compare", "kind"): _Suggested(_comparisons),
        ("compare", "arguments"): _ConfigAndOverrides(_dotted_keys),
        (command.name, "overrides"): _Suggested(_dotted_keys),
    }
    for parameter in command.params:
        parameter.type = types.get((command.name, parameter.name or ""), parameter.type)


def _comparisons(_: click.Context, typed: str) -> Iterable[str]:
    from mstrain.parity.kinds import KINDS

    return KINDS


def _config_names(_: click.Context, typed: str) -> Iterable[str]:
    from mstrain.config.packaged import packaged_files

    return packaged_files()


def _kinds_and_types(_: click.Context, typed: str) -> Iterable[str]:
    from mstrain.config.catalogue import kinds

    types = [name for spec in kinds() for name in spec.types()] if typed else []
    return dict.fromkeys([*(spec.kind for spec in kinds()), "config", *types])


def _config_in(given: Mapping[str, Any]) -> Path:
    if run := given.get("run"):
        return Path(expanduser(run), "config.yaml")
    return Path(expanduser(given.get("config") or (given.get("arguments") or [""])[0]))


def _dotted_keys(context: click.Context, typed: str) -> Iterable[str]:
    """List two levels of keys below the typed path, so that a shell stops at the next dot."""
    from mstrain.config.located import Entry, Location
    from mstrain.config.merging import read_config
    from mstrain.config.navigation import Navigator

    try:
        config = read_config(_config_in(context.params))
    except UsageError:
        config = Entry({}, Location(""))
    navigator, (*path, start) = Navigator(config), typed.split(".")
    keys = [key for key in navigator.keys_under(path) if key.startswith(start) and key != "extends"]
    if len(keys) == 1 and (inner := navigator.keys_under([*path, *keys])):
        keys += [f"{keys[0]}.{key}" for key in inner]
    # A config's names are text of someone else's, which the shell would insert unquoted.
    return [
        ".".join([*path, key]) for key in keys if key.replace(".", "").replace("_", "").isalnum()
    ]
