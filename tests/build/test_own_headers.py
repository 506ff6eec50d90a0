"""The headers that stand in for Python's and for the Windows SDK."""

import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from fakes import linux_only

from build_tools import ROOT, host, windows_imports

OUR_HEADERS = ROOT / "csrc" / "python" / "abi3"
REAL_HEADERS = Path(sysconfig.get_path("include"))
FIELDS = {
    "PyObject": ("ob_refcnt", "ob_type"),
    "PyMethodDef": ("ml_name", "ml_meth", "ml_flags", "ml_doc"),
    "PyModuleDef": ("m_base.m_init", "m_base.m_index", "m_base.m_copy", "m_name", "m_doc", "m_size", "m_methods"),
}
FACTS = [
    *("METH_VARARGS", "METH_NOARGS", "METH_O", "Py_EQ", "PYTHON_ABI_VERSION", "sizeof(Py_ssize_t)"),
    *(f"sizeof({name})" for name in FIELDS),
    *(f"offsetof({name}, {field})" for name, fields in FIELDS.items() for field in fields),
]


def evaluate(folder, headers, declarations=""):
    source = f"#include <Python.h>\n#include <stddef.h>\n{declarations}\nlong facts[] = {{{', '.join(FACTS)}}};\n"
    library = folder / f"{headers.name}.so"
    command = ["cc", "-xc", "-", "-shared", "-fPIC", "-DPy_LIMITED_API=0x030A0000", f"-I{headers}", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return dict(zip(FACTS, (ctypes.c_long * len(FACTS)).in_dll(ctypes.CDLL(library), "facts"), strict=True))


@linux_only
@pytest.mark.skipif(not (REAL_HEADERS / "Python.h").exists() or not shutil.which("cc"), reason="no Python.h or no cc")
def test_python_header_agrees_with_cpython(tmp_path):
    # A C compiler refuses a second declaration that differs from the first.
    text = (OUR_HEADERS / "Python.h").read_text()
    repeated = "".join(f"extern {part.partition(';')[0]};\n" for part in text.split("\nFAR_IMPORT ")[1:])
    assert evaluate(tmp_path, OUR_HEADERS) == evaluate(tmp_path, REAL_HEADERS, repeated)
    assert all(hasattr(ctypes.pythonapi, name) for name in windows_imports.imports()["python3"])


@pytest.mark.slow
def test_windows_module_builds_without_warnings(tmp_path, monkeypatch):
    """Fails as soon as csrc uses something that csrc/windows/include does not declare."""
    pytest.importorskip("ziglang")
    monkeypatch.setenv("FLASH_ATTN_ROCM_WERROR", "1")
    compiler = host.choose_compiler(host.WINDOWS, [])
    module = host.build_library(compiler, compiler.sources(), tmp_path).read_bytes()
    assert module.startswith(b"MZ")
    assert all(name in module for name in (b"PyInit__C\0", b"far_forward\0", b"python3.dll\0"))
