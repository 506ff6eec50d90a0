"""Environment variables and paths as people type and paste them.

cmd.exe keeps the quotes of `set NAME="value"` and the space before `&&`, web pages bring curly quotes, and Explorer's
Properties dialog puts an invisible U+202A before a path. The build loads this file by its path, so it imports only
from the standard library.
"""

import os
import re
import sys
import unicodedata
from collections.abc import Collection

ON, OFF = ("1", "on", "true", "yes"), ("0", "off", "false", "no")

_DOUBLE_QUOTES = '"\u201c\u201d\u201e'
_SINGLE_QUOTES = "'\u2018\u2019"
_JOINERS = "\u200c\u200d"  # Invisible too, but part of Persian words and of emoji, and so of folder names.


def _visible(typed: str, but: str = "") -> str:
    return "".join(letter for letter in typed if letter in but or unicodedata.category(letter) != "Cf")


def clean(typed: str) -> str:
    """Return a word, a number or a list of them without quotes, invisible marks and the space around it."""
    return re.sub(f"[{_DOUBLE_QUOTES}{_SINGLE_QUOTES}]", "", _visible(typed)).strip()


def word(typed: str) -> str:
    """Return a keyword in lower case. It also serves as the `type` of a command's option."""
    return clean(typed).lower()


def path(typed: str) -> str:
    """Return the path that was meant, or "" for none. A file that really has the name as typed wins."""
    if os.path.lexists(typed) and not (sys.platform == "win32" and typed.endswith(" ")):  # Windows overlooks those.
        return typed
    # Double quotes go wherever they are: Windows turns "C:\x\" into C:\x", and %BASE%\y into "C:\x"\y.
    meant = re.sub(f"[{_DOUBLE_QUOTES}]", "", _visible(typed, but=_JOINERS)).strip()
    if quoted := re.fullmatch(f"[{_SINGLE_QUOTES}](.*)[{_SINGLE_QUOTES}]", meant):  # A lone one is an apostrophe.
        meant = quoted[1].strip()
    return os.path.expanduser(meant)


def read(name: str) -> str:
    """Return the variable as `clean` leaves it, or "" if it is not set."""
    return clean(os.environ.get(name, ""))


def read_path(name: str) -> str:
    """Return the variable as `path` leaves it, or "" if it is not set."""
    return path(os.environ.get(name, ""))


def read_keyword(name: str, keywords: Collection[str], default: str) -> str:
    """Return which of the lower-case `keywords` the variable is. Anything else but nothing is a RuntimeError."""
    value = read(name)
    if value and value.lower() not in keywords:
        allowed = " or ".join(keywords) if len(keywords) == 2 else f"one of {', '.join(keywords)}"
        raise RuntimeError(f'{name} is "{value}"; it must be {allowed}')
    return value.lower() or default


def read_switch(name: str, default: bool) -> bool:
    """Return whether the variable is one of ON rather than one of OFF."""
    return read_keyword(name, ON + OFF, ON[0] if default else OFF[0]) in ON
