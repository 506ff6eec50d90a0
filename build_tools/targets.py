"""Groups of the manifest's targets, and how a list of targets is spelled."""

import re

from build_tools.from_package import manifest

AMD_FAMILIES = {family.name: family.targets for family in manifest.AMD_FAMILIES}
AMD_TARGETS = manifest.AMD_TARGETS
RADEON_TARGETS = tuple(t for family, targets in AMD_FAMILIES.items() if family.startswith("rdna") for t in targets)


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
