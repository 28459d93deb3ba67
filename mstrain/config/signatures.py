"""The arguments that a constructor takes by name, with those that `**kwargs` hands to its bases."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from inspect import Parameter
from typing import Any, NamedTuple, get_type_hints


def named_arguments(factory: Callable[..., Any]) -> Iterator[tuple[Parameter, Any]]:
    """Each with its annotation, but for those that a subclass gives to its base itself."""
    functions, skipped = [factory], 0
    if isinstance(factory, type):
        functions = [vars(cls)["__init__"] for cls in factory.__mro__ if "__init__" in vars(cls)]
        skipped = 1
    seen, touched, call = {"auto_prefix"}, set[str](), _BaseCall()
    for function in filter(inspect.isfunction, functions):
        try:  # a dataclass may inherit fields whose types only another module knows
            annotated = factory if is_dataclass(factory) else function
            annotations = get_type_hints(annotated, include_extras=True)
        except NameError:  # a plugin imports some type for its type checker alone
            annotations = {}
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        for position, parameter in enumerate(parameters):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position < call.positional:
                seen.add(parameter.name)
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if by_name and parameter.name not in seen:
                seen.add(parameter.name)
                # Without this, `flag: no` would reach an unannotated flag as a word, which is true.
                guessed = bool if isinstance(parameter.default, bool) else Any
                # The base's default need not hold, and so must not be written into a run's config.
                default = None if parameter.name in touched else parameter.default
                yield parameter.replace(default=default), annotations.get(parameter.name, guessed)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return
        call = _base_call(function)
        seen |= call.keywords
        touched |= call.touched


class _BaseCall(NamedTuple):
    """What a constructor does about its base's arguments, besides handing on `**kwargs`."""

    positional: int = 0
    keywords: frozenset[str] = frozenset()
    touched: frozenset[str] = frozenset()
    """Names that it may supply in another way, as with `kwargs.setdefault("name", 1)`."""


def _base_call(constructor: Callable[..., Any]) -> _BaseCall:
    try:  # under a header, a method's indented source parses as it is
        nodes = list(ast.walk(ast.parse(f"if True:\n{inspect.getsource(constructor)}")))
    except (OSError, SyntaxError):  # typed at a prompt, or generated
        return _BaseCall()
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    touched = frozenset(name for name in texts | keywords if isinstance(name, str))
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "__init__"
    ]
    if len(calls) != 1:
        return _BaseCall(touched=touched)
    [call] = calls
    passes_self = not ast.unparse(call.func).startswith("super(")
    given = sum(not isinstance(each, ast.Starred) for each in call.args) - passes_self
    return _BaseCall(given, frozenset(each.arg for each in call.keywords if each.arg), touched)
