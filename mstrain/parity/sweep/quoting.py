"""Names from users' files, spelt so that they stay text in a report or a command."""

import os
import re
import shlex

_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff"
    "\u202a-\u202e\u2066-\u2069]"  # these reverse the text that follows
)


def one_line(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))


def shell_word(word: str) -> str:
    """What cannot be printed goes in as its bytes, in the `$'...'` of bash and zsh."""

    def as_bytes(found: re.Match[str]) -> str:
        return "'$'" + "".join(map(r"\x{:02x}".format, os.fsencode(found[0]))) + "''"

    return _UNPRINTABLE.sub(as_bytes, shlex.quote(word))
