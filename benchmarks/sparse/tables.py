"""The measurements as Markdown."""

from benchmarks.sparse.results import Errors, Speeds
from flash_attn_rocm._cli.bench.report import percent
from flash_attn_rocm._cli.terminal import table


def of_errors(errors: Errors) -> str:
    rows = (
        (
            row.picture + f" (ran exact in {row.exact_layers} of {len(row.layers)} layers)" * bool(row.exact_layers),
            f"{row.keep:g}",
            percent(row.mean),
            percent(row.worst),
            str(row.layers.index(row.worst)),
        )
        for row in errors.rows
    )
    heading = ("picture", "keep", "mean, %", "worst, %", "worst layer, from 0")
    return f"### Relative L2 error\n\n{errors.data}; {errors.device}.\n\n{table(heading, *rows)}\n"


def of_speeds(speeds: Speeds) -> str:
    rows = (
        (f"{row.keep:g}" + " (ran exact)" * row.ran_exact, f"{speeds.exact_ms / row.speed:.3f}", f"{row.speed:.2f}")
        for row in speeds.rows
    )
    return f"### Speed\n\n{describe_speeds(speeds)}\n\n{table(('keep', 'ms', 'speed-up'), *rows)}\n"


def describe_speeds(speeds: Speeds) -> str:
    words = f"{speeds.data}; {speeds.device}. Our exact attention takes {speeds.exact_ms:.3g} ms"
    if speeds.own_loop_ms is None:
        return f"{words}."
    return f"{words} in the shared loop, which is the one compared, and {speeds.own_loop_ms:.3g} ms in this GPU's own."
