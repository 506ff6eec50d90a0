"""Which GPU targets exist, and how a list of them is spelled."""

import re

# Each family has a header kernels/arch/<family>.h.
AMD_FAMILIES = {
    "rdna1": ("gfx1010", "gfx1011", "gfx1012", "gfx1013"),
    "rdna2": ("gfx1030", "gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    "rdna3": ("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
    "rdna4": ("gfx1200", "gfx1201"),
    "gcn": ("gfx900", "gfx906", "gfx908", "gfx90c"),
    "cdna": ("gfx90a", "gfx942", "gfx950"),
}
AMD_TARGETS = tuple(target for targets in AMD_FAMILIES.values() for target in targets)
RADEON_TARGETS = tuple(t for family, targets in AMD_FAMILIES.items() if family.startswith("rdna") for t in targets)
OLDEST_NVIDIA = 80


def family_of(target: str) -> str | None:
    """The family of a supported target; None for any other text."""
    if match := re.fullmatch(r"sm_([1-9][0-9]{1,2})", target):
        return "nvidia" if int(match[1]) >= OLDEST_NVIDIA else None
    return next((family for family, targets in AMD_FAMILIES.items() if target in targets), None)


def is_nvidia(target: str) -> bool:
    return family_of(target) == "nvidia"


def split_list(text: str) -> list[str]:
    """The words of a target list, in lower case, without feature suffixes such as ":xnack-"."""
    words = re.split(r"""[\s,;"'\u2018\u2019\u201c\u201d]+""", text.lower())
    return [word.partition(":")[0] or word for word in words if word]
