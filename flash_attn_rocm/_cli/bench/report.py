"""The benchmark's output: Markdown that is also legible in a terminal."""

import collections
import itertools
import platform
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

import flash_attn_rocm
from flash_attn_rocm._cli.bench import kernels, measure
from flash_attn_rocm._cli.bench.checks import SPARSE_QUERIES
from flash_attn_rocm._cli.bench.contenders import EXACT, OURS, SHARED, UNMASKED
from flash_attn_rocm._cli.bench.workloads import Workload
from flash_attn_rocm._cli.terminal import table
from flash_attn_rocm._selection import choices

FASTEST = "fastest sdpa"
_ALL_FORWARD = "all forward"
_SHARED_SUFFIX = SHARED.removeprefix("ours")
_LOOPS = ((OURS, ""), (SHARED, ", shared loop"))
_SYNTHETIC = f"The input is synthetic video, so the error, on {SPARSE_QUERIES} queries of every head, is not a model's."

Ratios = dict[str, dict[str, list[float]]]  # By group and rival, one for each shape.


@dataclass(frozen=True)
class Result:
    seconds: float
    extra_bytes: int | None
    error: float | None = None  # Relative L2, against fp64.
    kernels: Sequence[str] = ()  # Those of ours that one call runs.


@dataclass
class Outcome:
    workload: Workload
    results: dict[str, Result] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # Why a contender has no result.
    kernels: Sequence[str] = ()

    def ratios(self, of: str = OURS) -> dict[str, float]:
        """Our other calls stand beside the loop that they ran. FASTEST is the best of SDPA's back ends."""
        if of not in self.results:
            return {}
        rivals = (name for name in self.results if name not in (OURS, SHARED))
        ratios = {
            name.removesuffix(_SHARED_SUFFIX): self.results[name].seconds / self.results[of].seconds
            for name in rivals
            if not name.startswith("ours-") or name.endswith(_SHARED_SUFFIX) == (of == SHARED)
        }
        sdpa = [ratio for name, ratio in ratios.items() if name.startswith("sdpa-")]
        return ratios | {FASTEST: min(sdpa)} if sdpa else ratios

    def remark(self, name: str) -> str:
        """Marks the rows of sparse_attn_func and int8_attn_func."""
        if not self.workload.is_approximate or name not in (OURS, SHARED):
            return ""
        ran = self.results[name].kernels
        words = [f"keep {self.workload.keep:g}"] if self.workload.keep else []
        words += ["approximate"] * kernels.any_sparse(ran) + ["8 bits"] * kernels.any_int8(ran)
        return f" ({', '.join(words if len(words) > bool(self.workload.keep) else [*words, 'ran exact'])})"


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} CPU, {capability}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    runtime = f"{gpu.gcnArchName}, HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{gpu.name}, {runtime}"


def versions(device: torch.device) -> str:
    is_tuned = device.type == "cuda" and choices.on_gpu(device.index).tilings
    return f"{OURS} {flash_attn_rocm.__version__}{' (tuned)' if is_tuned else ''}, torch {torch.__version__}"


def heading(device: torch.device, rounds: int) -> str:
    warm = ", each of repeated calls with a warm cache" if device.type == "cuda" and measure.least_seconds() else ""
    return (
        f"## {describe(device)}\n\n"
        f"{versions(device)}, {platform.platform()}.\n"
        f"Median of up to {rounds} interleaved rounds{warm}. "
        "A ratio is the rival's time over ours: above 1, we are faster."
    )


def host_times(found: Mapping[str, Sequence[float] | str]) -> str:
    """Each call has our seconds and SDPA's, or why it has none."""
    rows = [
        (name, f"{times[0] * 1e6:.1f}", f"{times[1] * 1e6:.1f}", f"{times[1] / times[0]:.2f}")
        for name, times in found.items()
        if not isinstance(times, str)
    ]
    notes = [f"- {name} was not measured: {reason}" for name, reason in found.items() if isinstance(reason, str)]
    parts = (table(("call", "ours, us", "SDPA, us", "ratio"), *rows) if rows else "", "\n".join(notes))
    return "\n\n".join(filter(None, ("### Host time of one eager call", *parts)))


def percent(error: float) -> str:
    return f"{100 * error:.3g}"


def section(outcome: Outcome) -> str:
    workload, ratios = outcome.workload, outcome.ratios()
    unit, work = ("GB/s", workload.bytes_moved / 1e9) if workload.queries == 1 else ("TFLOP/s", workload.flops / 1e12)
    rows = [
        (
            name + outcome.remark(name),
            f"{result.seconds * 1e3:.4f}",
            f"{work / result.seconds:.3f}",
            "unknown" if result.extra_bytes is None else f"{result.extra_bytes / 2**20:.2f}",
            "" if result.error is None else percent(result.error),
            f"{ratios[name]:.2f}" if name in ratios else "",
        )
        for name, result in outcome.results.items()
    ]
    notes = [f"- our kernels: {', '.join(outcome.kernels)}"] if outcome.kernels else []
    notes += [f"- {unit} counts the work that is skipped, too."] * (
        workload.stands_apart and bool(rows) and bool(workload.keep or not workload.int8)
    )
    notes += [f"- {_SYNTHETIC}"] * bool(workload.grid and rows)
    notes += [f"- {name}: {reason}" for name, reason in sorted(outcome.left_out.items())]
    parts = (
        f"### {workload.name} ({workload.group}, {workload.flops / 1e9:.3g} GFLOP)",
        table(("contender", "ms", unit, "extra MiB", "error, %", "ratio"), *rows) if rows else "",
        "\n".join(notes),
    )
    return "\n\n".join(filter(None, parts))


def ratios_by_group(outcomes: Sequence[Outcome]) -> Ratios:
    ratios: Ratios = collections.defaultdict(lambda: collections.defaultdict(list))
    for outcome in (x for x in outcomes if not x.workload.stands_apart):
        groups = [outcome.workload.group, *[_ALL_FORWARD] * (not outcome.workload.backward)]
        for group, (ours, label) in itertools.product(groups, _LOOPS):
            for name, ratio in outcome.ratios(ours).items():
                ratios[group + label][name].append(ratio)
    return {group: ratios[group] for group in sorted(ratios, key=lambda group: group.startswith(_ALL_FORWARD))}


def summary(ratios: Ratios) -> str:
    def cell(values: list[float]) -> str:
        return f"{statistics.geometric_mean(values):.2f} ({min(values):.2f}, {len(values)})" if values else ""

    rivals = list(dict.fromkeys(name for group in ratios.values() for name in group))
    rows = ((group, *(cell(ratios[group].get(name, [])) for name in rivals)) for group in ratios)
    return f"### Geomean ratio (lowest, number of shapes)\n\n{table(('group', *rivals), *rows)}"


def _gains_of(outcome: Outcome) -> Iterator[tuple[str, ...]]:
    workload = outcome.workload
    for ours, label in _LOOPS:
        if gain := outcome.ratios(ours).get(EXACT if workload.is_approximate else UNMASKED):
            result = outcome.results[ours]
            yield (
                workload.name + label + outcome.remark(ours),
                f"{workload.batch}x{workload.heads}x{workload.keys}x{workload.head_size}",
                f"{result.seconds * 1e3:.4f}",
                f"{gain * result.seconds * 1e3:.4f}",
                f"{gain:.2f}",
                "" if result.error is None else percent(result.error),
            )


def gains(outcomes: Sequence[Outcome]) -> str:
    """The summary of the workloads that stand apart. It is empty without them."""
    rows = [row for outcome in outcomes if outcome.workload.stands_apart for row in _gains_of(outcome)]
    parts = (
        "### Speed over our plain call: exact, unmasked, in the same loop",
        table(("workload", "shape", "ms", "plain, ms", "speed-up", "error, %"), *rows),
        *[f"- sparse: {_SYNTHETIC}"] * any(outcome.workload.grid for outcome in outcomes),
    )
    return "\n\n".join(parts) if rows else ""
