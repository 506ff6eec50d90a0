"""What `doctor` shows in a terminal."""

from collections.abc import Iterator
from typing import Any

from flash_attn_rocm._machine import spelling


def render(report: dict[str, Any]) -> str:
    sections = [_table(_installation_rows(report))]
    sections += [_table(_device_rows(device)) for device in report["devices"]]
    sections += [_table(_comfyui_rows(report["comfyui"]))] if report["comfyui"] else []
    sections += [_table(iter((("note", note),))) for note in report["notes"]]
    sections += [_table(iter((("PROBLEM", item["problem"]), ("  fix", item["fix"])))) for item in report["problems"]]
    return "\n\n".join([*sections, _verdict(report)])


def _table(rows: Iterator[tuple[str, str]]) -> str:
    return "\n".join(f"{name:17}" + value.replace("\n", "\n" + " " * 17) for name, value in rows)


def _installation_rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    build = report["build"]
    yield from ((name, version) for name, version in report["versions"].items() if version)
    yield "folder", build["folder"]
    counts = ", ".join(f"{count} for {target}" for target, count in build["code_objects"].items())
    yield "code objects", counts or f"none. {build['summary']}"
    yield "compilers", "\n".join(f"{part}: {name}" for part, name in build["compilers"].items()) or "unknown"
    yield "GPU runtime", "\n".join(report["runtime_libraries"]) or "none loaded"
    yield "overrides", "\n".join(f"{name}={value}" for name, value in report["overrides"].items()) or "none"


def _device_rows(device: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield device["device"], device["name"] if device["device"] == "cpu" else f"{device['name']}, {device['target']}"
    cases = device["cases"]
    if device["ok"]:
        worst = max(case["error"] / case["limit"] for case in cases)
        kernels = len({kernel for case in cases for kernel in case["kernels"]})
        result = f"all {len(cases)} cases passed on {kernels} kernels; the largest error is {worst:.0%} of its limit"
    else:
        result = f"FAILED: {sum(case['ok'] for case in cases)} of {len(cases)} cases passed" if cases else "not run"
    yield "  conformance", result
    if tuning := device["tuning"]:
        yield "  tuning", "\n".join(_tuning_lines(device["device"], tuning))
    yield "  PyTorch's SDPA", "\n".join(f"{name}: {state}" for name, state in device["sdpa"].items()) or "not tried"


def _comfyui_rows(comfyui: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "ComfyUI", " in ".join(filter(None, (comfyui["version"], comfyui["folder"])))
    yield "  node pack", "\n".join(comfyui["node_folders"]) or "not installed"
    if comfyui["log"]:
        yield "  its log", "\n".join(comfyui["log"])


def _tuning_lines(device: str, tuning: dict[str, Any]) -> Iterator[str]:
    yield f"{tuning['classes']} classes, tuned on {tuning['date']}" if tuning["date"] else "not tuned for this build"
    if tuning["note"]:
        yield tuning["note"]
    if tuning["file"] and (tuning["note"] or not tuning["date"]):
        yield f"For more speed, run: {spelling.command('tune', '--device', device)}"


def _verdict(report: dict[str, Any]) -> str:
    if count := len(report["problems"]):
        return f"{count} problem{'s' * (count > 1)} found."
    return "All checks passed." + " torch sees no GPU, so only the CPU was checked." * (len(report["devices"]) == 1)
