"""ComfyUI's zip, made in a moment from the package under test instead of from a release's wheels."""

import json
import zipfile

import flash_attn_rocm
from build_tools import ROOT, host, node_zip, registry
from flash_attn_rocm._machine import PACKAGE, copies

METADATA = "Metadata-Version: 2.1\nName: flash_attn_rocm\nSummary: A test's\nLicense: MIT\nRequires-Python: >=3.10\n"
CPU_ONLY = {"targets": [], "compiler": {"host": "some C compiler"}, "reasons": [], "kernels": {}, "digests": {}}


def write_wheel(folder, version, platform=host.MANYLINUX, changes=None):
    """This package without its GPU kernels, posing as that version. `changes` maps names in it to other contents."""
    paths = [
        path for path in PACKAGE.rglob("*") if path.is_file() and not {"__pycache__", "code_objects"} & {*path.parts}
    ]
    files = {path.relative_to(PACKAGE).as_posix(): path.read_bytes() for path in paths}
    files["__init__.py"] = files["__init__.py"].replace(flash_attn_rocm.__version__.encode(), version.encode())
    files |= {"build_info.json": json.dumps(CPU_ONLY).encode(), **(changes or {})}
    files = {f"flash_attn_rocm/{name}": content for name, content in files.items()}
    record = "".join(f"{name},{copies.record_digest(content)},{len(content)}\n" for name, content in files.items())
    for name, text in (("METADATA", f"{METADATA}Version: {version}\n"), ("RECORD", record)):
        files[f"flash_attn_rocm-{version}.dist-info/{name}"] = text
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"flash_attn_rocm-{version}-cp310-abi3-{platform}.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return folder / wheel.filename


def write_zip(folder, version, changes=None, **listing):
    return node_zip.build([write_wheel(folder, version, changes=changes)], ROOT, folder, registry.Listing(**listing))


def unpack(archive, destination):
    with zipfile.ZipFile(archive) as file:
        file.extractall(destination)
    return destination
