"""`python -m build_tools.release`: the sdist, from it the Windows and manylinux wheels, and from them ComfyUI's zip."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from build_tools import ROOT, BuildError, node_zip, process, registry
from build_tools.host import RELEASE_PLATFORMS
from build_tools.selection import OWN_VARIABLE
from build_tools.toolchain import COMPILER_VARIABLE

SIZE_LIMIT_BYTES = 60_000_000


def _call_backend(hook: str, source: Path, output: Path, archs: str, *options: str) -> Path:
    """In a process of its own, as the protocol demands, but with the build requirements of this environment."""
    env = {**os.environ, OWN_VARIABLE: archs, COMPILER_VARIABLE: "pinned", "CC": ""}
    call = f"import sys, build_tools.backend as b; b.{hook}(sys.argv[1], {{'--build-option': sys.argv[2:]}})"
    with tempfile.TemporaryDirectory(dir=output) as staging:
        if subprocess.run([sys.executable, "-c", call, staging, *options], cwd=source, env=env, check=False).returncode:
            raise BuildError(f"{hook} failed; its output is above. It needs the `test` extra installed.")
        (made,) = Path(staging).iterdir()
        return made.replace(output / made.name)


def build_release(output: Path, platforms: list[str], archs: str, listing: registry.Listing) -> list[Path]:
    output.mkdir(parents=True, exist_ok=True)
    sdist = _call_backend("build_sdist", ROOT, output, archs)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
        (source,) = Path(folder).iterdir()  # One tree for all: even without a cache, kernels compile once.
        wheels = [_call_backend("build_wheel", source, output, archs, f"--plat-name={name}") for name in platforms]
        files = [*wheels, node_zip.build(wheels, source, output, listing)]
    for file in files:
        if file.stat().st_size >= SIZE_LIMIT_BYTES:
            raise BuildError(f"{file.name} has {file.stat().st_size} bytes; the limit is {SIZE_LIMIT_BYTES}.")
    return [sdist, *files]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m build_tools.release", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="folder for the files (default: dist)")
    parser.add_argument("--platform", choices=RELEASE_PLATFORMS, action="append", help="default: both")
    parser.add_argument("--archs", default="all", help="GPU targets (default: all)")
    parser.add_argument("--publisher", type=registry.publisher, default="", help="your id at the Comfy Registry")
    parser.add_argument("--url", type=registry.url, default="", help="the repository's address, for the Registry")
    options = parser.parse_args()
    platforms = list(dict.fromkeys(options.platform or RELEASE_PLATFORMS))
    listing = registry.Listing(options.publisher, options.url)
    try:
        files = build_release(options.output.absolute(), platforms, options.archs, listing)
    except BuildError as error:
        sys.exit(f"error: {error}")
    for file in files:
        process.say(f"{file.stat().st_size / 1e6:6.1f} MB  {file}")
    if lacking := listing.lacking():
        process.say(f"The zip works in custom_nodes. For the Comfy Registry it lacks {' and '.join(lacking)}.")


if __name__ == "__main__":
    main()
