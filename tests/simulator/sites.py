"""Which code objects the simulator's tests build, and where each case runs. Compiling is most of what they cost.

Every build of stand_in.py has the smallest head size. Beyond that a family's dtypes take turns, at the sizes that bring
a new tile shape, or with CI=true at every size. Cases then run only where a code object exists anyway.
"""

import re
from typing import NamedTuple

from support import c_api_cases
from support.cases import PADDED_HEAD_SIZES
from support.ci import IN_CI, LONG

from build_tools.targets import family_of
from flash_attn_rocm._manifest import DTYPES, INT8_HEAD_SIZES, SOURCES, code_objects
from simulator.build import KERNELS
from simulator.stand_in import MATRIX_BUILDS, VECTOR_BUILDS

COMMON_SIZE = 64  # Most cases have this head size, or the smallest.
MODELS_SIZE = 128  # Most models have this one.
MATRIX_SIZES, VECTOR_SIZES = SOURCES["forward"].head_sizes + SOURCES["wide"].head_sizes, SOURCES["vector"].head_sizes


class Site(NamedTuple):
    target: str
    dtype: str
    size: int

    def __str__(self):
        return f"{self.target}-{self.dtype}-d{self.size}"

    @property
    def sources(self):
        """Those of the forward pass, and of the backward pass if this size has one."""
        if self[:2] in MATRIX_BUILDS:
            return ("forward", "backward") if self.size <= PADDED_HEAD_SIZES[-1] else ("wide",)
        backward = self.size in (VECTOR_SIZES[0], *SOURCES["vector_backward"].head_sizes)
        return ("vector", "vector_backward") if backward else ("vector",)


def padded(size, sizes):
    return min(each for each in sizes if each >= size)


def _tile_shapes(family, size):
    """Return the family's tiles for a head size, but for read_ahead, which only reorders loads."""
    text = (KERNELS / "tiles" / f"{family}.h").read_text()
    tables = "".join(re.findall(rf" far_{family}_\w*tiles\[\] = .*?\n}};", text, re.DOTALL))
    rows = "".join(row for row in tables.split(".head_size = ") if row.startswith(f"{size},"))
    shapes = re.findall(r"(?:\.(decode|queries|keys)\w* = {)?(\.waves.*?)\.read_ahead", rows, re.DOTALL)
    assert shapes, f"kernels/tiles/ has changed its form, or has no size {size} for {family}"
    return {(kind, " ".join(fields.split())) for kind, fields in shapes}


def _matrix_sites():
    families = {}
    for build in MATRIX_BUILDS:
        families.setdefault(family_of(build[0]), []).append(build)
    seen, names = set(), list(families)
    for turn, size in enumerate(MATRIX_SIZES):
        for place in range(len(names)):
            family = names[(turn + place) % len(names)]
            builds, shapes = families[family], _tile_shapes(family, size)
            if turn == 0:
                yield from (Site(*build, size) for build in builds)
            elif IN_CI or place == 0 or size in (COMMON_SIZE, MODELS_SIZE) or shapes - seen:
                yield Site(*builds[turn % len(builds)], size)
            seen |= shapes


def _vector_sites():
    """All families share these tiles."""
    yield from (Site(*build, VECTOR_SIZES[0]) for build in VECTOR_BUILDS)
    for turn, size in enumerate(VECTOR_SIZES[1:]):
        for step in (0, 4) if size == COMMON_SIZE else (0,):
            yield Site(*VECTOR_BUILDS[(turn + step) % len(VECTOR_BUILDS)], size)


def _alternative_sites():
    """Yield (site, source). Each family's table is run whole in CI, and else at head size 128. Dtypes take turns."""
    for target in ("gfx1100", "gfx1201", "gfx942", "gfx1030"):
        built = [(source, size) for source, dtype, size in code_objects(target) if dtype == "fp16"]
        for turn, (source, size) in enumerate(item for item in built if SOURCES[item[0]].tiling):
            if IN_CI or size == MODELS_SIZE:
                yield Site(target, ("fp16", "bf16")[turn % 2], size), source


ALTERNATIVES = tuple(_alternative_sites())
MATRIX, VECTOR = tuple(_matrix_sites()), tuple(_vector_sites())
# The loop's code differs with the family and the head size, and the quantiser's with the dtype.
INT8 = tuple(
    Site(target, DTYPES[(turn + step) % len(DTYPES)], size)
    for turn, target in enumerate(("gfx1030", "gfx1201", "gfx1100"))
    for step, size in enumerate(INT8_HEAD_SIZES)
)
SMALLEST = tuple(site for site in MATRIX + VECTOR if site.size <= VECTOR_SIZES[0])
# With their sources: those that only some calls need.
OTHERS = (
    *((site, source) for site in SMALLEST for source in ("append", "survey")),
    *((site, "sparse") for site in MATRIX if site.size in SOURCES["sparse"].head_sizes),
    *((site, "vector_sparse") for site in VECTOR if site.size in SOURCES["vector_sparse"].head_sizes),
    *((site, "int8") for site in INT8),
)


def serving(case):
    """Return the matrix sites and the vector sites whose code objects run a case."""
    size, value_size = c_api_cases.sizes(case)
    wide = max(size, value_size) > PADDED_HEAD_SIZES[-1]
    matrix_size = (
        padded(value_size, SOURCES["wide"].head_sizes) if wide else padded(max(size, value_size), MATRIX_SIZES)
    )
    vector_size = padded(value_size, VECTOR_SIZES)
    return [site for site in MATRIX if site.size == matrix_size], [site for site in VECTOR if site.size == vector_size]


def in_turns(cases):
    """Return (site, case) pairs.

    A case gets a matrix site, or two in CI and in a long run. Some also get a vector site, where they take far longer.
    """
    pairs, every = [], 3 if IN_CI or LONG else 8
    for turn, case in enumerate(cases):
        matrix, vector = serving(case)
        chosen = [matrix[(turn + step) % len(matrix)] for step in ((0, 2) if IN_CI or LONG else (0,))]
        chosen += [vector[turn // every % len(vector)]] if turn % every == 0 else []
        pairs += [(site, case) for site in dict.fromkeys(chosen)]
    return pairs


def int8_in_turns(cases):
    """Return (site, case) pairs: one family for a case, or in CI and in a long run all."""
    pairs = []
    for turn, case in enumerate(cases):
        fitting = [site for site in INT8 if site.size == padded(max(c_api_cases.sizes(case)), INT8_HEAD_SIZES)]
        pairs += [(site, case) for site in (fitting if IN_CI or LONG else [fitting[turn % len(fitting)]])]
    return pairs
