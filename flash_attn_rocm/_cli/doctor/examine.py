"""Gathers the report, which is what `doctor --json` prints."""

import contextlib
import platform
from pathlib import Path
from typing import Any

from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._cli import terminal
from flash_attn_rocm._cli.doctor import comfyui, fixes, installation
from flash_attn_rocm._cli.doctor.worker import ProbeError, Worker
from flash_attn_rocm._machine import advice, build_info

Report = dict[str, Any]

_BACKENDS = {"flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "cudnn": "CUDNN_ATTENTION", "math": "MATH"}


def examine(custom_nodes: Path | None = None) -> Report:
    report: Report = {
        "ok": False,
        "versions": installation.versions() | dict.fromkeys(("torch", "hip", "cuda")),
        "build": installation.build(),
        "overrides": installation.overrides(),
        "runtime_libraries": [],
        "devices": [],
        "comfyui": None,
        "problems": [],
        "notes": [],
    }
    if damaged := report["build"]["damaged"]:
        names = ", ".join(damaged[:3]) + (f" and {len(damaged) - 3} more" if len(damaged) > 3 else "")
        _add_problem(report, f"Code objects are missing or damaged: {names}.", fixes.reinstall())
    with contextlib.closing(Worker()) as worker, contextlib.closing(terminal.ProgressBar()) as progress:
        progress.show("starting torch", 0, 1)
        if plan := _survey(report, worker):
            for device in report["devices"]:
                if _has_kernels(report, device):
                    _run_cases(report, device, plan, worker, progress)
                if device["ok"] and device["device"] != "cpu":
                    with contextlib.suppress(ProbeError):
                        device["tuning"] = worker.call("tuning", device["device"])
                progress.show(f"{device['device']}: PyTorch's attention", 1, 1)
                _try_backends(report, device, worker)
    report["notes"] = fixes.notes(_gpus(report))
    if custom_nodes is not None:
        report["comfyui"], problems, notes = comfyui.examine(custom_nodes)
        report["notes"] += notes
        for problem, fix in problems:
            _add_problem(report, problem, fix)
    report["ok"] = not report["problems"]
    return report


def _add_problem(report: Report, problem: str, fix: str) -> None:
    report["problems"].append({"problem": problem, "fix": fix})


def _survey(report: Report, worker: Worker) -> list[Report]:
    """Find the versions and the devices. Return the conformance run's cases, or none if nothing can run."""
    try:
        report["versions"] |= worker.call("torch_versions")
    except ProbeError as error:
        _add_problem(report, f"torch cannot be imported: {error}", build_info.for_failed_torch(str(error)))
        return []

    gpus, rocm_torch = [], bool(report["versions"]["hip"])
    try:
        gpus = worker.call("devices")
    except ProbeError as error:
        fix = advice.for_blocked_file(str(error)) or fixes.for_unseen_gpu(rocm_torch)
        _add_problem(report, f"torch cannot list the GPUs: {error}", fix)
    else:
        if not gpus and (rocm_torch or installation.has_amd_gpu()):
            cause = "is a ROCm build, but sees no GPU" if rocm_torch else "is not a ROCm build, so it sees no AMD GPU"
            _add_problem(report, f"torch {report['versions']['torch']} {cause}.", fixes.for_unseen_gpu(rocm_torch))
    with contextlib.suppress(ProbeError):
        report["runtime_libraries"] = worker.call("runtime_libraries")
    for device in (*gpus, {"device": "cpu", "name": platform.machine(), "target": "cpu", "multiprocessors": None}):
        report["devices"].append(device | {"ok": False, "cases": [], "sdpa": {}, "tuning": None})

    try:
        worker.call("load_extension")
        plan: list[Report] = worker.call("conformance_plan")
    except ProbeError as error:
        _add_problem(report, f"The import failed: {error}", fixes.for_extension(str(error)))
        return []
    return plan


def _gpu(device: Report) -> advice.Gpu:
    return advice.Gpu._make(device[field] for field in advice.Gpu._fields)


def _gpus(report: Report) -> list[advice.Gpu]:
    return [_gpu(device) for device in report["devices"] if device["device"] != "cpu"]


def _describe(device: Report) -> str:
    return f"{device['device']} ({device['name']}, {device['target']})"


def _has_kernels(report: Report, device: Report) -> bool:
    target = device["target"]
    if target == "cpu":
        return True
    if fix := advice.for_zluda(_gpu(device)):
        _add_problem(report, f"{_describe(device)} runs under ZLUDA.", fix)
    elif report["build"]["code_objects"].get(target):
        return True
    elif manifest.family_of(target):
        _add_problem(report, f"This installation has no kernels for {_describe(device)}.", fixes.reinstall(target))
    else:
        _add_problem(report, f"{_describe(device)} is not supported.", fixes.for_unsupported_gpu(_gpus(report)))
    return False


def _run_cases(
    report: Report, device: Report, plan: list[Report], worker: Worker, progress: terminal.ProgressBar
) -> None:
    """A wrong answer lets the run go on. An error ends it, since a GPU that has hung once would hang again."""
    failures = []
    for done, case in enumerate(plan):
        label = f"{case['name']} ({case['dtype']}, head size {case['head_size']})"
        progress.show(f"{device['device']}: {label}", done, len(plan))
        device["cases"].append(case | {"ok": False, "error": None, "limit": None, "kernels": []})
        try:
            result = worker.call("conformance", device["device"], case["dtype"], case["name"])
        except ProbeError as error:
            failures.append(f"{label}: {error}")
            break
        size, limit = result["error"], result["limit"]
        device["cases"][-1] |= result | {"ok": size is not None and size <= limit}
        if size is None:
            failures.append(f"{label}: the result is not finite")
        elif size > limit:
            failures.append(f"{label}: error {size:.3g}, limit {limit:.3g}")
    device["ok"] = not failures
    if failures:
        message = "\n".join([f"{_describe(device)} failed the conformance run.", *failures])
        _add_problem(report, message, fixes.for_failure(device["device"], device["target"], message, _gpus(report)))


def _try_backends(report: Report, device: Report, worker: Worker) -> None:
    """For information: PyTorch's troubles are not problems of ours."""
    absent = ("efficient", "cudnn") if device["device"] == "cpu" else ("cudnn",) if report["versions"]["hip"] else ()
    for name, backend in _BACKENDS.items():
        if name not in absent:
            try:
                state = "launches" if worker.call("sdpa_backend", device["device"], backend) else "unavailable"
            except ProbeError as error:
                state = f"fails: {str(error).splitlines()[0][:120]}"
            device["sdpa"][name] = state
