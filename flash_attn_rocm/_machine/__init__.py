"""This machine and installation. Nothing here needs the extension, and only gpus.py needs torch."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
