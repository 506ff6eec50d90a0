"""The zip for ComfyUI's custom_nodes, made from the release's wheels.

Its one folder is a whole node pack, laid out as flash_attn_rocm/_machine/copies.py describes. Explorer and
ComfyUI-Manager put another folder around that one, so the root also has what ComfyUI and the Manager look for there.
"""

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from build_tools import BuildError, registry
from build_tools.from_package import copies

_BUILD_INFO = f"{copies.NAME}/build_info.json"
_SHIM = f"{copies.NAME}/integrations/comfyui/shim/"
_TEMPLATES = Path(__file__).with_name("node_folder")
_DATE = (2020, 1, 1, 0, 0, 0)  # Any fixed one makes the zip reproducible.
_UNIX, _PLAIN_FILE = 3, 0o100644


def _merge_build_info(records: Sequence[Mapping[str, Any]]) -> bytes:
    """The wheels' records differ only in what concerns the extension module."""
    merged = dict(records[0])
    merged["reasons"] = list(dict.fromkeys(reason for record in records for reason in record["reasons"]))
    hosts = dict.fromkeys(record["compiler"]["host"] for record in records)
    merged["compiler"] = merged["compiler"] | {"host": ", ".join(hosts)}
    merged["digests"] = {
        target: hashlib.sha256("".join(record["digests"][target] for record in records).encode()).hexdigest()[:16]
        for target in merged["digests"]
    }
    return json.dumps(merged, indent=1).encode()


def _merge_wheels(wheels: Sequence[Path]) -> tuple[dict[str, bytes], bytes]:
    """Return the package's files, with every platform's module, and the wheels' METADATA."""
    files: dict[str, bytes] = {}
    records = []
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            own = {name: archive.read(name) for name in archive.namelist()}
        (metadata,) = (content for name, content in own.items() if name.endswith(".dist-info/METADATA"))
        records.append(json.loads(own.pop(_BUILD_INFO)))
        for name, content in own.items():
            if name.startswith(f"{copies.NAME}/") and files.setdefault(name, content) != content:
                raise BuildError(f"The wheels differ in {name}, which the zip holds once.")
    return files | {_BUILD_INFO: _merge_build_info(records)}, metadata


def _write(path: Path, files: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name, _DATE)
            entry.create_system, entry.external_attr = _UNIX, _PLAIN_FILE << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def build(wheels: Sequence[Path], source: Path, output: Path, listing: registry.Listing) -> Path:
    """Write the zip into the folder `output`. `source` gives the licence and the manual."""
    wheels = sorted(wheels)
    package, metadata = _merge_wheels(wheels)
    version = wheels[0].name.split("-")[1]
    # The zip takes the shim's place, whose paths are the package's longest.
    shim = {name.removeprefix(_SHIM): package.pop(name) for name in list(package) if name.startswith(_SHIM)}

    information = f"{copies.NAME}-{version}.dist-info"
    package[f"{information}/METADATA"] = metadata
    record = "".join(f"{name},{copies.record_digest(data)},{len(data)}\n" for name, data in sorted(package.items()))
    package[f"{information}/RECORD"] = record.encode()
    copy = f"{version}-{hashlib.sha256(record.encode()).hexdigest()[:6]}"

    pyproject = registry.pyproject(metadata, [wheel.stem.split("-")[-1] for wheel in wheels], listing).encode()
    inner = {f"{copy}/{name}": content for name, content in sorted(package.items())}
    inner |= {name: content for name, content in sorted(shim.items()) if name.startswith("example_workflows/")}
    for path in (source / "LICENSE", *sorted(source.glob("docs/*.*"))):
        inner[path.relative_to(source).as_posix()] = path.read_bytes()
    for name in ("README.md", "__init__.py", "command.py", "prestartup_script.py"):
        inner[name] = (_TEMPLATES / name).read_bytes()
    inner |= {"copies.py": package[f"{copies.NAME}/_machine/copies.py"], "pyproject.toml": pyproject}
    inner[copies.POINTER] = f"{copy}\n".encode()  # After the copy: if unpacking stops short, the earlier one stays on.

    files = {f"{copies.INNER_FOLDER}/{name}": content for name, content in inner.items()}
    files |= dict.fromkeys(("__init__.py", "prestartup_script.py"), (_TEMPLATES / "forwarder.py").read_bytes())
    path = output / f"ComfyUI-{copies.INNER_FOLDER}-{version}.zip"
    partial = path.with_suffix(".partial")
    _write(partial, files | {"pyproject.toml": pyproject})
    return partial.replace(path)
