"""Builds all that the package holds besides Python source: the module, the code objects and the record of both."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from build_tools import ROOT, BuildError, host, kernels, process, resources, seal, twins
from build_tools.ninja_file import Tool
from build_tools.selection import OWN_VARIABLE, Selection, select_targets
from build_tools.targets import is_nvidia
from build_tools.toolchain import Llvm


def _skip(selection: Selection, targets: list[str], why: str) -> None:
    if targets:
        selection.targets = [target for target in selection.targets if target not in targets]
        selection.reasons.append(f"Skipped {', '.join(targets)}: {why}")


def settle_amd_compiler(selection: Selection) -> Llvm | None:
    """Drops the targets that nobody named and only an absent, newer compiler could build."""
    if not (wanted := [target for target in selection.targets if not is_nvidia(target)]):
        return None
    try:
        compiler = kernels.choose_amd_compiler(wanted, optional=set(wanted) - set(selection.demanded))
    except BuildError as error:
        raise BuildError(f"{error}\nTo build without GPU kernels, set {OWN_VARIABLE}=cpu.") from None
    selection.reasons += [f"Passed over {line}." for line in compiler.rejected]
    selection.reasons.append(f"The AMD kernels' compiler is {compiler.llvm}.")
    _skip(selection, [target for target in wanted if target not in compiler.targets], "no compiler here builds that.")
    return compiler.llvm


def settle_nvcc(selection: Selection) -> Tool | None:
    """An NVIDIA card that merely was detected never fails the build."""
    nvcc = None
    for target in filter(is_nvidia, list(selection.targets)):
        try:
            nvcc = kernels.choose_nvcc(target)
        except BuildError as error:
            if target in selection.demanded:
                raise
            _skip(selection, [target], str(error))
    return nvcc


def replace_built_files(package: Path, files: Mapping[str, bytes]) -> None:
    """Makes `files` the package's only built files, so that nothing of an earlier build stays."""
    for path in sorted([*package.glob("code_objects/**/*"), *package.glob("_C.*so"), *package.glob("_C.*pyd")])[::-1]:
        name = path.relative_to(package).as_posix()
        if path.is_file() and name not in files:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    for name, contents in files.items():
        path = package / name
        if not path.is_file() or path.read_bytes() != contents:
            # Rename into place: writing over a module that a process has mapped would crash that process.
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f"{os.getpid()}.tmp")
            temporary.write_bytes(contents)
            try:
                temporary.replace(path)
            except PermissionError:
                temporary.unlink()
                raise BuildError(f"Cannot replace {path}. Close the programs that use it, and try again.") from None


def digest_for(target: str, module: bytes, images: Mapping[str, bytes]) -> str:
    """Covers all that a tuning depends on: the target's code objects, and the module, which holds the planner."""
    parts = [module, *(images[name] for name in sorted(images) if name.startswith(f"{target}/"))]
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def build_package(package: Path, platform: str) -> None:
    """`platform` is a wheel's platform tag."""
    selection = select_targets()
    try:
        llvm, nvcc = settle_amd_compiler(selection), settle_nvcc(selection)
        compiler = host.choose_compiler(platform, selection.reasons)
        process.say("\n".join([*selection.reasons, f"Building for {', '.join(['the CPU', *selection.targets])}."]))
        module = host.build_library(compiler, compiler.sources(), ROOT / "build" / "host" / platform)
        code_objects = kernels.build_code_objects(selection.targets, llvm=llvm, nvcc=nvcc)
    except BuildError as error:
        raise BuildError("\n  ".join([f"{error}\nThe build's decisions:", *selection.reasons])) from None

    # The module comes first: where Windows refuses to replace it, its code objects stay too.
    files, digest = {module.name: module.read_bytes()}, seal.sources_digest()
    images = {item.name: seal.sealed(item.path.read_bytes(), digest) for item in code_objects}
    files |= {f"code_objects/{name}": contents for name, contents in twins.shrink(images, digest).items()}
    info = {
        "targets": selection.targets,
        "compiler": {"amd": llvm and str(llvm), "nvidia": nvcc and nvcc.version, "host": str(compiler)},
        "reasons": selection.reasons,
        "kernels": {item.name: resources.read_resources(item) for item in code_objects},
        "digests": {target: digest_for(target, files[module.name], images) for target in selection.targets},
    }
    files["build_info.json"] = json.dumps(info, indent=1).encode()
    replace_built_files(package, files)
