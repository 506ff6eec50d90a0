"""Decides which GPU targets to build, and keeps the reasons."""

from dataclasses import dataclass, field

from build_tools import BuildError, detection
from build_tools.from_package import manifest, variables
from build_tools.targets import AMD_TARGETS, RADEON_TARGETS, family_of, split_list

OWN_VARIABLE = "FLASH_ATTN_ROCM_ARCHS"
INHERITED_VARIABLES = ("GPU_ARCHS", "PYTORCH_ROCM_ARCH")  # Often set for another project, or by a container image.
VALID_WORDS = f"{', '.join(AMD_TARGETS)}, sm_{manifest.OLDEST_NVIDIA} and later, native, all, cpu"


@dataclass
class Selection:
    targets: list[str] = field(default_factory=list)
    demanded: list[str] = field(default_factory=list)  # Named in our own variable: the build fails without them.
    reasons: list[str] = field(default_factory=list)  # Sentences.


def _supported(targets: list[str], reasons: list[str]) -> list[str]:
    if skipped := [target for target in dict.fromkeys(targets) if not family_of(target)]:
        reasons.append(f"Skipped {', '.join(skipped)}: not supported (valid targets: {VALID_WORDS}).")
    return [target for target in targets if family_of(target)]


def _native(reasons: list[str]) -> list[str]:
    amd = detection.find_amd_targets(reasons)
    if amd and (targets := _supported(amd + detection.find_override_targets(reasons), reasons)):
        return targets
    targets = _supported(detection.find_nvidia_targets(reasons), reasons)
    if not amd and (sign := detection.sign_of_amd()):
        reasons.append(f"No AMD GPU was found, but {sign}, so every Radeon target was chosen.")
        return [*RADEON_TARGETS, *targets]
    if not targets:
        reasons.append("No supported GPU was found." if amd else "No GPU and no sign of ROCm was found.")
    return targets


def _expand(words: list[str], reasons: list[str]) -> list[str]:
    targets: list[str] = []
    for word in dict.fromkeys(words):
        if word == "native":
            targets += _native(reasons)
        elif word == "all":
            targets += AMD_TARGETS
        elif word != "cpu":
            targets.append(word)
    return list(dict.fromkeys(targets))


def select_targets() -> Selection:
    reasons = []
    if words := split_list(setting := variables.read(OWN_VARIABLE)):
        demanded = _expand([word for word in words if word != "native"], [])
        if invalid := [word for word in demanded if not family_of(word)]:
            raise BuildError(
                f"{OWN_VARIABLE} is {setting!r}, but {', '.join(invalid)} is not a supported target. "
                f"Valid targets: {VALID_WORDS}."
            )
        reasons.append(f"{OWN_VARIABLE} was {setting!r}.")
        return Selection(_expand(words, reasons), demanded, reasons)
    for name in INHERITED_VARIABLES:
        if words := split_list(setting := variables.read(name)):
            reasons.append(f"{name} was {setting!r}.")
            if (targets := _supported(_expand(words, reasons), reasons)) or {"native", "cpu"} & set(words):
                return Selection(targets, [], reasons)
    return Selection(_expand(["native"], reasons), [], reasons)
