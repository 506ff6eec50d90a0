"""Writes the manifest as C: manifest.h for every file, and manifest_rows.h for csrc/plan/catalog.c."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from build_tools import ninja_file
from build_tools.from_package import manifest

_LIMITS = ("MAX_HEAD_SIZE", "MAX_BACKWARD_HEAD_SIZE", "MAX_PAGED_HEAD_SIZE", "PAGE_SIZE_STEP", "GPU_HEAD_SIZE_STEP")
_NOTICE = "/* Made from flash_attn_rocm/_manifest.py. */"


def _enum(kind: str, prefix: str, names: Iterable[str]) -> str:
    members = "".join(f"FAR_{prefix}{name.upper()}, " for name in dict.fromkeys(names))
    return f"typedef enum far_{kind} {{ {members}FAR_{kind.upper()}_COUNT }} far_{kind};"


def _declarations() -> Iterator[str]:
    sources = manifest.SOURCES.values()
    yield from (f"#define FAR_{name} {getattr(manifest, name)}" for name in _LIMITS)
    yield f"#define FAR_SPARSE_HEAD_SIZES {', '.join(map(str, manifest.SPARSE_HEAD_SIZES))}"
    yield f"#define FAR_MAX_INT8_HEAD_SIZE {max(manifest.INT8_HEAD_SIZES)}"
    yield f"#define FAR_MAX_EXTENT INT64_C({manifest.MAX_EXTENT})"
    yield from (f"#define FAR_NEEDS_{name.upper()} {manifest.features(name)}U" for name in manifest.FEATURES)
    yield "#define FAR_FEATURE_NAMES " + ", ".join(f'"{name}"' for name in manifest.FEATURES)
    yield from (f"#define FAR_{name.upper()}_SUPPORTS {bits}U" for name, bits in manifest.PATHS.items())
    yield _enum("entry", "", (entry.name for source in sources for entry in source.entries))
    yield _enum("source", "SOURCE_", (source.stem for source in sources))
    yield f"#define FAR_OBJECT_COUNT {sum(len(source.head_sizes) for source in sources)}"
    for family in manifest.FAMILIES.values():
        dtypes = (
            f"[FAR_SOURCE_{source.stem.upper()}][{source.tiling}] = "
            + str(sum(1 << manifest.DTYPES.index(dtype) for dtype in built))
            for source, built in family.builds.items()
        )
        yield f"#define FAR_{family.name.upper()}_BUILDS {{{', '.join(dtypes)}}}"
    yield "#define FAR_FAMILIES(X) " + " ".join(f"X({name})" for name in manifest.FAMILIES)
    pairs = (f'X("{target}", {family.name})' for family in manifest.FAMILIES.values() for target in family.targets)
    yield f"#define FAR_TARGETS(X) {' '.join(pairs)}"
    supported = f"{', '.join(manifest.AMD_TARGETS)}, or sm_{manifest.OLDEST_NVIDIA} and later"
    yield f'#define FAR_SUPPORTED_TARGETS "{supported}"'


def _rows() -> Iterator[str]:
    """Initialisers of far_object. A source's head sizes ascend."""
    for source in manifest.SOURCES.values():
        for size in source.head_sizes:
            entries = ", ".join(
                f'[FAR_{entry.name.upper()}] = {{"{entry.name}", {entry.supports}U, {entry.requires}U}}'
                for entry in source.entries_at(size)
            )
            yield f'{{"{source.name}", FAR_SOURCE_{source.stem.upper()}, {source.tiling}, {size}, {{{entries}}}}},'


def write(folder: Path) -> Path:
    """Brings both files in `folder` up to date, and returns it."""
    for name, lines in (("manifest.h", ["#pragma once", *_declarations()]), ("manifest_rows.h", _rows())):
        ninja_file.write_if_changed(folder / name, "\n".join([_NOTICE, *lines, ""]).encode())
    return folder
