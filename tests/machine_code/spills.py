"""The most scratch bytes that each kernel may use on any target of a family. One that is not listed may use none.

`python -m tests.machine_code.spills [family ...]` measures them anew. It builds those families whole.
"""

import sys
from pathlib import Path

from build_tools.kernels import build_code_objects
from build_tools.resources import read_resources
from build_tools.targets import AMD_FAMILIES, STREAMS, family_of

TABLE = Path(__file__).with_suffix(".txt")


def ceilings():
    return {(family, kernel): int(size) for family, kernel, size in map(str.split, TABLE.read_text().splitlines())}


def rewrite(families, code_objects):
    table = {key: size for key, size in ceilings().items() if key[0] not in families}
    for item in code_objects:
        for kernel, figures in read_resources(item).items():
            key = family_of(item.target), kernel
            table[key] = max(table.get(key, 0), figures["scratch_bytes"])
    TABLE.write_text("".join(f"{family} {kernel} {size}\n" for (family, kernel), size in sorted(table.items()) if size))


if __name__ == "__main__":
    chosen = sys.argv[1:] or list(AMD_FAMILIES)
    rewrite(chosen, build_code_objects([each for name in chosen for each in AMD_FAMILIES[name] if each in STREAMS]))
