"""What the user has told ComfyUI, and whether that leaves us as the default. It imports no torch."""

import dataclasses
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from flash_attn_rocm._machine import variables

VARIABLE = "FLASH_ATTN_ROCM_COMFYUI"
INT8 = "int8"
WORDS_FOR_ON = (*variables.ON, INT8)
ATTENTION_FLAG = re.compile(r"--use-[a-z0-9-]*attention\b")
ATTENTION_MODULE, VAE_MODULE = "comfy.ldm.modules.attention", "comfy.ldm.modules.diffusionmodules.model"
# ComfyUI's answers to these decide its memory budget, and whether nodes with attention code of their own call SDPA.
QUESTIONS = ("pytorch_attention_enabled", "pytorch_attention_enabled_vae", "pytorch_attention_flash_attention")


@dataclasses.dataclass
class Start:
    why_off: str | None = "its prestartup script has not run; restart ComfyUI"
    has_taken_over: bool = False


start = Start()


def options() -> Any:
    return sys.modules["comfy.cli_args"].args


def is_ours(file: str | None) -> bool:
    """Whether a module of another name is one of our stand-ins."""
    return file is not None and Path(file).is_file() and b"flash_attn_rocm" in Path(file).read_bytes()


def leads_to_us(flag: str, serves_flash_flag: bool) -> bool:
    if flag == "--use-sage-attention":
        return is_ours(getattr(importlib.util.find_spec("sageattention"), "origin", None))
    return flag == "--use-flash-attention" and serves_flash_flag


def why_switched_off() -> str | None:
    """A value that means nothing is taken as off, since whoever set it hardly wanted the default."""
    try:
        word = variables.read_keyword(VARIABLE, (*variables.ON, *variables.OFF, INT8), variables.ON[0])
    except RuntimeError as error:
        return str(error)
    return None if word in WORDS_FOR_ON else f"{VARIABLE} is {variables.read(VARIABLE)}"


def asks_for_int8() -> bool:
    return variables.read(VARIABLE).lower() == INT8


def why_off(serves_flash_flag: bool) -> str | None:
    given = (f"--{name.replace('_', '-')}" for name, value in vars(options()).items() if value is True)
    flags = [flag for flag in given if ATTENTION_FLAG.fullmatch(flag) and not leads_to_us(flag, serves_flash_flag)]
    return why_switched_off() or (f"{flags[0]} asks for another attention" if flags else None)
