"""The ctypes structs of support/c_api.py against the public header."""

import ctypes
import re
import subprocess

import pytest
from support import c_api
from support.common import c_compiler

from build_tools import ROOT

STRUCTS = {
    "far" + re.sub("([A-Z])", r"_\1", name).lower(): value
    for name, value in vars(c_api).items()
    if isinstance(value, type) and issubclass(value, ctypes.Structure)
}


def differences(folder, name, struct):
    """The compiler's complaints. An initialiser for each field exposes one that hides in the struct's padding."""
    lines = [f'_Static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "size");']
    values = []
    for field, kind in struct._fields_:
        offset, size = getattr(struct, field).offset, ctypes.sizeof(kind)
        lines.append(f'_Static_assert(offsetof({name}, {field}) == {offset}, "offset of {field}");')
        lines.append(f'_Static_assert(sizeof((({name} *)0)->{field}) == {size}, "size of {field}");')
        values.append("{0}" if issubclass(kind, ctypes.Structure | ctypes.Array) else "0")
    lines.append(f"{name} whole = {{{', '.join(values)}}};")
    (folder / "check.c").write_text("\n".join(['#include "flash_attn_rocm.h"', *lines, ""]))
    command = [*c_compiler(), f"-I{ROOT / 'csrc/include'}", "-Werror=missing-field-initializers", "-c", "check.c"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else ""


def test_every_struct_with_a_size_has_a_copy():
    header = (ROOT / "csrc/include/flash_attn_rocm.h").read_text()
    assert {"far_forward_args"} < set(re.findall(r"struct (\w+) {\s+size_t struct_size;", header)) <= set(STRUCTS)


@pytest.mark.parametrize("name", STRUCTS)
def test_sizes_and_offsets_agree(tmp_path, name):
    assert differences(tmp_path, name, STRUCTS[name]) == ""


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda fields: [field for field in fields if field[0] != "causal"], "missing"),
        (lambda fields: fields[:-1], "size"),
        (lambda fields: [fields[1], fields[0], *fields[2:]], "offset of struct_size"),
    ],
    ids=["in the padding", "last", "order"],
)
def test_a_forgotten_or_misplaced_field_shows(tmp_path, change, complaint):
    wrong = type("Wrong", (ctypes.Structure,), {"_fields_": change(c_api.ForwardArgs._fields_)})
    assert complaint in differences(tmp_path, "far_forward_args", wrong)
