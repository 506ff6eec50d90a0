"""Each kernel's registers and scratch, for the build's record."""

import re
import struct
from collections.abc import Iterator

from build_tools.kernels import CodeObject
from build_tools.targets import is_nvidia

Resources = dict[str, dict[str, int]]  # kernel name -> figure -> value

_AMD_FIELDS = {"vgpr_count": "registers", "private_segment_fixed_size": "scratch_bytes"}
_NVIDIA_ATTRIBUTES = {0x2F: "registers", 0x11: "scratch_bytes"}  # EIATTR_REGCOUNT, EIATTR_FRAME_SIZE


def amd_kernel_metadata(assembly: str) -> list[dict[str, str]]:
    """The top-level fields of each kernel's entry in the metadata note."""
    entries = re.split(r"^  - ", assembly.partition("amdhsa.kernels:")[2], flags=re.MULTILINE)
    parsed = (dict(re.findall(r"^(?: {4})?\.(\w+): +(\S+)", entry, re.MULTILINE)) for entry in entries)
    return [fields for fields in parsed if "name" in fields]


def _from_assembly(text: str) -> Resources:
    return {
        fields["name"]: {figure: int(fields[key]) for key, figure in _AMD_FIELDS.items()}
        for fields in amd_kernel_metadata(text)
    }


def _string_at(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode()


def elf_sections(elf: bytes) -> dict[str, bytes]:
    (start,) = struct.unpack_from("<Q", elf, 0x28)
    stride, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, start + index * stride) for index in range(count)]
    sections = [(name, elf[offset : offset + size]) for name, offset, size in headers]
    return {_string_at(sections[names_index][1], name): contents for name, contents in sections}


def _nvidia_attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    has_payload = 4
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        end = position + 4 + (size if form == has_payload else 0)
        yield attribute, info[position + 4 : end]
        position = end


def _from_cubin(cubin: bytes) -> Resources:
    sections = elf_sections(cubin)
    symbol_size = 24
    resources: Resources = {}
    for attribute, payload in _nvidia_attributes(sections.get(".nv.info", b"")):
        if attribute in _NVIDIA_ATTRIBUTES:
            symbol, value = struct.unpack("<II", payload)
            (name,) = struct.unpack_from("<I", sections[".symtab"], symbol * symbol_size)
            resources.setdefault(_string_at(sections[".strtab"], name), {})[_NVIDIA_ATTRIBUTES[attribute]] = value
    return {name: figures for name, figures in resources.items() if "registers" in figures}  # Not helper functions.


def read_resources(code_object: CodeObject) -> Resources:
    if is_nvidia(code_object.target):
        return _from_cubin(code_object.path.read_bytes())
    return _from_assembly(code_object.assembly.read_text(encoding="utf-8", errors="replace"))
