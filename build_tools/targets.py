"""Groups of the manifest's targets, and how a list of targets is spelled."""

import re

from build_tools.from_package import manifest

AMD_FAMILIES = {family.name: family.targets for family in manifest.AMD_FAMILIES}
AMD_TARGETS = manifest.AMD_TARGETS
RADEON_TARGETS = tuple(t for family, targets in AMD_FAMILIES.items() if family.startswith("rdna") for t in targets)

# The pinned compiler writes the same assembly for all of a group, but for the target's name. No kernel may tell them
# apart by a macro such as __gfx1031__. tests/machine_code/test_streams.py checks both.
_SAME_STREAM = (
    ("gfx900", "gfx90c"),
    ("gfx1010", "gfx1013"),
    ("gfx1011", "gfx1012"),
    ("gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    ("gfx1150", "gfx1152", "gfx1153"),
    ("gfx1201", "gfx1200"),
)


def stream_of(target: str) -> str:
    """The target that the pinned compiler compiles for in this one's place; often itself."""
    return next((group[0] for group in _SAME_STREAM if target in group), target)


STREAMS = tuple(target for target in AMD_TARGETS if stream_of(target) == target)


def family_of(target: str) -> str | None:
    """The name of a supported target's family; None for any other text."""
    family = manifest.family_of(target)
    return family.name if family else None


def is_nvidia(target: str) -> bool:
    return manifest.family_of(target) in manifest.NVIDIA_FAMILIES


def split_list(text: str) -> list[str]:
    """The words of a target list, in lower case, without feature suffixes such as ":xnack-"."""
    words = re.split(r"""[\s,;"'\u2018\u2019\u201c\u201d]+""", text.lower())
    return [word.partition(":")[0] or word for word in words if word]
