"""The pyproject.toml that the Comfy Registry and ComfyUI-Manager read, and the two inputs that only a publisher has."""

import argparse
import email
import json
import re
import urllib.parse
from collections.abc import Sequence
from typing import NamedTuple

from build_tools.from_package import copies, variables
from build_tools.host import MANYLINUX, WINDOWS

_SYSTEMS = {WINDOWS: "Microsoft :: Windows", MANYLINUX: "POSIX :: Linux"}


class Listing(NamedTuple):
    publisher: str = ""
    url: str = ""

    def lacking(self) -> list[str]:
        """Return what the Registry requires and this does not have."""
        required = {"a PublisherId (--publisher)": self.publisher, "a Repository (--url)": self.url}
        return [name for name, value in required.items() if not value]


def publisher(typed: str) -> str:
    """The `type` of --publisher. A profile page shows the id after an @."""
    name = variables.word(typed).removeprefix("@")
    if name and not re.fullmatch("[a-z][a-z0-9-]*", name):
        raise argparse.ArgumentTypeError(
            f"{typed!r} is not a publisher's id, which starts with a letter and has only a to z, digits and hyphens"
        )
    return name


def url(typed: str) -> str:
    """The `type` of --url."""
    if not (text := variables.path(typed)):  # It is pasted as a path is, and may hold an apostrophe too.
        return ""
    parts = urllib.parse.urlsplit(text)
    if "@" in parts.netloc:
        raise argparse.ArgumentTypeError("the address holds a user name or a password, which the zip would publish")
    if parts.scheme not in ("http", "https") or not parts.hostname or " " in text or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{typed!r} is not a web address: it must start with https://, with no spaces")
    return text


def pyproject(metadata: bytes, platforms: Sequence[str], listing: Listing) -> str:
    """It has no dependencies, so the Manager runs no pip."""
    wheel = email.message_from_bytes(metadata)
    systems = [f"Operating System :: {_SYSTEMS[platform]}" for platform in platforms]
    tables: dict[str, dict[str, object]] = {
        "project": {
            "name": copies.INNER_FOLDER,
            "version": wheel["Version"],
            "description": wheel["Summary"],
            "requires-python": wheel["Requires-Python"],
            "classifiers": [*systems, "Environment :: GPU :: AMD ROCm"],
        },
        "project.license": {"text": wheel["License"]},
        "project.urls": {"Repository": listing.url},
        "tool.comfy": {"PublisherId": listing.publisher, "DisplayName": "Flash Attention ROCm"},
    }
    # JSON's strings and lists of printable text are TOML's too.
    return "\n".join(
        f"[{table}]\n" + "".join(f"{key} = {json.dumps(x, ensure_ascii=False)}\n" for key, x in keys.items() if x)
        for table, keys in tables.items()
    )
