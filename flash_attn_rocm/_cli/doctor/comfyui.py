"""Whether a ComfyUI will use us. It reads files only: starting that ComfyUI would run all of its nodes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flash_attn_rocm._machine import PACKAGE, copies, spelling, variables
from flash_attn_rocm.integrations.comfyui import flash_flag, installer, settings

_SCRIPT_SUFFIXES = (".bat", ".cmd", ".ps1", ".sh")
_COMMENT = re.compile(r"(?im)^\s*(#|::|@?rem\b).*")
# A value ends with its line. One that the shell would expand is unknown, and does not count.
_SWITCH = re.compile(rf"(?i){settings.VARIABLE}[ \t]*=[ \t]*([^\s&;$%]*)")
_NO_NODES = "--disable-all-custom-nodes"
_LOG_LINE = re.compile(r"flash_attn_rocm \d\S* (?:uses|leaves) .*|flash_attn_rocm(?: is off)?: .*")
_NEEDED = {  # The functions that default.py replaces or calls.
    "comfy/model_management.py": settings.QUESTIONS,
    "comfy/ldm/modules/attention.py": ("wrap_attn", "optimized_attention_for_device"),
    "comfy/ldm/modules/diffusionmodules/model.py": ("vae_attention",),
}

Problem = tuple[str, str]  # With its fix.


def examine(custom_nodes: Path) -> tuple[dict[str, Any], list[Problem], list[str]]:
    """Return the report's section, the problems, and notes."""
    root = custom_nodes.parent
    installed = [folder for folder in [custom_nodes / installer.FOLDER] if folder.is_dir()]
    folders = list(dict.fromkeys([*installed, *copies.node_folders(custom_nodes)]))
    version = re.search(r'__version__ = "([\w.+-]+)"', _read(root / "comfyui_version.py"))
    section = {
        "folder": str(root),
        "version": version and version[1],
        "node_folders": [str(folder) for folder in folders],
        "log": _LOG_LINE.findall(_read(root / "user" / "comfyui.log"))[-2:],
    }
    problems = [*_with_the_pack(custom_nodes, folders), *_with_comfyui(root)]
    if why := settings.why_switched_off():
        problems.append((f"A ComfyUI that starts from here leaves us off: {why}.", f"Unset {settings.VARIABLE}."))
    scripts = {path: _why_off(text) for path, text in _scripts(root)}
    notes = [f"Started by {path}, ComfyUI leaves us off, since it has {why}." for path, why in scripts.items() if why]
    if scripts and all(scripts.values()):
        problems += [(note, "Take that out of the script.") for note in notes]
        notes = []
    return section, problems, notes


def _read(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _with_the_pack(custom_nodes: Path, folders: list[Path]) -> Iterator[Problem]:
    own = copies.node_folder(PACKAGE)
    install = f"Run: {spelling.command('comfyui', 'install', str(custom_nodes))}"
    if disabled := [] if folders else sorted(custom_nodes.glob("*flash-attn-rocm*.disabled")):
        yield f"The node pack is disabled: {disabled[0]}", "Enable it in the Manager, or take .disabled off its name."
    elif not folders:
        yield f"{custom_nodes} does not have the node pack.", f"Put {own} there." if own else install
    for folder in folders:
        if missing := [name for name in ("__init__.py", "prestartup_script.py") if not (folder / name).is_file()]:
            yield f"{folder} lacks {' and '.join(missing)}.", "Delete that folder, and install the node pack again."
    if environment := installer.other_environment(custom_nodes.parent):
        problem = f"This ComfyUI seems to use the Python in {environment}, but another Python was checked."
        yield problem, "Run this command, and any installation, with that Python."


def _with_comfyui(root: Path) -> Iterator[Problem]:
    """Desktop and --base-directory keep the program elsewhere, and then nothing can be said."""
    if (root / "comfy").is_dir():
        texts = {file: _read(root / file) for file in _NEEDED}
        if missing := [name for file, names in _NEEDED.items() for name in names if f"def {name}(" not in texts[file]]:
            problem = f"This ComfyUI lacks {', '.join(missing)}, so we cannot become its default attention."
            yield problem, "Update ComfyUI and this package. Until then, use our two nodes."


def _scripts(root: Path) -> Iterator[tuple[Path, str]]:
    """Yield those that start ComfyUI on a GPU. The portable build has them one folder up."""
    for folder in (root, root.parent) if (root.parent / "python_embeded").is_dir() else (root,):
        for path in sorted(folder.iterdir()):
            text = _COMMENT.sub("", _read(path)) if path.suffix.lower() in _SCRIPT_SUFFIXES else ""
            if "main.py" in text and not re.search(r"--cpu(?![\w-])", text):
                yield path, text


def _why_off(script: str) -> str | None:
    switch = _SWITCH.search(script)
    if switch and variables.word(switch[1]) not in ("", *settings.WORDS_FOR_ON):
        return f"{settings.VARIABLE}={variables.clean(switch[1])}"
    if _NO_NODES in script and "flash-attn-rocm" not in script.partition("--whitelist-custom-nodes")[2]:
        return _NO_NODES
    serves_flash_flag = flash_flag.Finder().has_no_rival()
    return next(
        (x for x in settings.ATTENTION_FLAG.findall(script) if not settings.leads_to_us(x, serves_flash_flag)), None
    )
