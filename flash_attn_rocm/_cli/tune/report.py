"""What `tune` prints: Markdown that is also legible in a terminal."""

import torch

from flash_attn_rocm._cli.terminal import table
from flash_attn_rocm._selection import choices, classes, store


def heading(index: int, key: store.Key) -> str:
    origin = "measured on Hopper" if key.target.startswith("sm_") else "estimates: no AMD card has timed them"
    return (
        f"## {key.device} (cuda:{index}, {key.target})\n\n"
        f"flash_attn_rocm {key.build}, torch {torch.__version__}. The default tiles are {origin}."
    )


def results(record: store.Record) -> str:
    chosen = {x.name: record.classes[x.name] for x in classes.CLASSES if x.name in record.classes}
    tuned = sum(not x.raced for x in chosen.values())
    chosen |= {name: x for name, x in record.classes.items() if x.raced}
    rows = [
        (
            f"{name}, raced" if x.raced else name,
            f"tiling {x.tiling}" if x.tiling else "default",
            _ratio(x.speedup if x.tiling else None),
            _ratio(x.sdpa_ratio),
            _route(x),
            _int8(x),
        )
        for name, x in chosen.items()
    ]
    tiled, routed = sum(x.tiling > 0 for x in chosen.values()), sum(_route(x) != "" for x in chosen.values())
    counts = f"{tuned} of {len(classes.CLASSES)} classes" + f", and {len(chosen) - tuned} raced" * (tuned < len(chosen))
    parts = [
        table(("class", "our fastest", "over default", "over SDPA", "integrations use", "8 bits, if asked"), *rows),
        (
            "A ratio is the other's time over that of our fastest: above 1, ours is faster. "
            "That of 8 bits is our fastest's time over theirs."
        ),
        f"Tuned on {record.date}: {counts}. Another tiling won in {tiled}, and SDPA in {routed}.",
    ]
    if all(x.sdpa_ratio is None for x in chosen.values()):
        parts.append("SDPA was not timed: this torch has no fused kernel that works on this GPU.")
    if not all(map(choices.is_current, chosen.values())):
        parts.append("Results of SDPA under another torch are not used. To time this one's, tune again.")
    return "\n\n".join(parts)


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _int8(choice: store.Choice) -> str:
    return (
        "" if choice.int8 is None else f"{'run' if choice.int8 else 'stay exact'} {_ratio(choice.int8_speedup)}".strip()
    )


def _route(choice: store.Choice) -> str:
    is_routed = choice.winner not in (None, store.OURS) and choices.is_current(choice)
    return f"SDPA, {choice.winner}" if is_routed else ""
