"""What `list` prints."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from mstrain.cli.terminal import console, literal, paragraph, table
from mstrain.config.catalogue import KeyListing, TypeListing, list_common_keys, list_types
from mstrain.config.packaged import headline, packaged_files
from mstrain.config.suggestions import advice
from mstrain.errors import UsageError


def show_listing(names: Sequence[str]) -> None:
    """Show the named kinds in brief and the named types in full. By default, show every kind."""
    output, types, common = console(), list_types(), list_common_keys()
    kinds = [*common, "config"]
    for name in names or kinds:
        wanted = name.lower()
        if wanted.removesuffix("s") in ("config", "recipe"):
            _show_configs(output)
        elif kind := next((k for k in common if wanted in (k, f"{k}s", f"{k}es")), None):
            _show_kind(output, kind, [each for each in types if each.kind == kind], common[kind])
        elif matches := [each for each in types if each.name.lower() == wanted]:
            for each in matches:
                _show_type(output, each, common[each.kind])
        else:
            choices = [*kinds, *(each.name for each in types)]
            raise UsageError(f"no kind or type is called `{name}`{advice(name, choices)}")
        output.print()


def _show_kind(
    output: Console, kind: str, types: Sequence[TypeListing], common: Sequence[KeyListing]
) -> None:
    shown = table(kind, "keys")
    for each in types:
        shown.add_row(literal(each.name, "cyan"), _in_brief(each.keys))
    if common:
        shown.add_row("all of them", _in_brief(common), style="dim")
    output.print(shown)


def _show_type(output: Console, listing: TypeListing, common: Sequence[KeyListing]) -> None:
    output.print(literal(f"{listing.name} ({listing.kind})", "bold cyan"))
    output.print(paragraph(listing.summary, indent=""))
    shown = table("key", "value", "default")
    own = {key.name for key in listing.keys}
    for key in *listing.keys, *(each for each in common if each.name not in own):
        shown.add_row(*map(literal, key))
    output.print(shown)


def _show_configs(output: Console) -> None:
    shown = table("config", "mstrain init NAME writes it")
    for name, path in packaged_files().items():
        shown.add_row(literal(name, "cyan"), headline(path))
    output.print(shown)


def _in_brief(keys: Sequence[KeyListing]) -> Text:
    return literal(", ".join(key.brief() for key in keys))
