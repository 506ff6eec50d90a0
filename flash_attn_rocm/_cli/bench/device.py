"""The --device option of `bench` and `tune`."""

import argparse
import re

import torch

from flash_attn_rocm._machine import advice
from flash_attn_rocm._machine import gpus as _gpus


def choose(parser: argparse.ArgumentParser, word: str | None) -> torch.device | None:
    """Return the device that `word` names, by default the largest GPU. None means that torch sees no GPU."""
    if word == "cpu":
        return torch.device("cpu")
    found = re.fullmatch(r"(?:cuda|hip|gpu)?[: ]*([0-9]{0,4})", word or "")
    if found is None:
        parser.error(f"--device is {word}; it must name a device, such as cuda:1 or 1")
    if not (gpus := _gpus.visible()):
        return None
    index = int(found[1]) if found[1] else advice.largest(gpus)
    if index >= len(gpus):
        parser.error(f"--device is {word}, but torch sees only {', '.join(f'cuda:{i}' for i in range(len(gpus)))}")
    return torch.device("cuda", index)
