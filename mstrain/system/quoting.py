"""Escaping users' text, so that it stays text in a terminal, a report or a command."""

import os
import re
import shlex

_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff"
    "\u202a-\u202e\u2066-\u2069]"  # these reverse the text that follows
)


def one_line(text: str) -> str:
    """Replace control characters, line breaks included, by their escape sequences."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    """Like `one_line`, but keep the line breaks."""
    return "\n".join(map(one_line, text.split("\n")))


def shell_word(word: str) -> str:
    """Quote a word for bash and zsh, with unprintable characters as `$'...'` escapes."""

    def as_bytes(found: re.Match[str]) -> str:
        return "'$'" + "".join(map(r"\x{:02x}".format, os.fsencode(found[0]))) + "''"

    return _UNPRINTABLE.sub(as_bytes, shlex.quote(word))
