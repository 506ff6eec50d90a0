"""The `doctor` command. It never imports torch: whatever can crash or hang runs in a worker process."""

import argparse
import functools
import json

from flash_attn_rocm._cli import terminal


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check that flash_attn_rocm is on, and right",
        description="Describes this installation and checks its answers on each device. Exits with 1 on a problem.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    # A path that is pasted without quotes arrives split at its spaces.
    parser.add_argument("--comfyui", nargs="+", metavar="DIR", help="also check that this ComfyUI will use it")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from flash_attn_rocm._cli.doctor import examine, text
    from flash_attn_rocm.integrations.comfyui import installer

    try:
        report = examine.examine(installer.find_custom_nodes(" ".join(options.comfyui)) if options.comfyui else None)
    except installer.RefusalError as error:
        parser.error(f"--comfyui: {error}")
    terminal.write(json.dumps(report, indent=2) if options.json else text.render(report))
    return 0 if report["ok"] else 1
