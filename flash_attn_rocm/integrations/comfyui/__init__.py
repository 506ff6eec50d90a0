"""ComfyUI. This file is the `comfyui` command, and imports neither torch nor the extension.

`shim/` is what the command copies into ComfyUI. Users keep those copies across releases, so the two names that they
use are permanent: the module `node_pack`, and the file `prestartup.py` with its `main()`.
"""

import argparse
import sys

from flash_attn_rocm._machine import variables


def add_command(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "comfyui",
        help="add the node pack to a ComfyUI, or remove it",
        description="Makes ours the attention of a ComfyUI. Run it with ComfyUI's own Python.",
    )
    parser.add_argument("action", type=variables.word, choices=("install", "uninstall"))
    # A path that is pasted without quotes arrives split at its spaces.
    parser.add_argument(
        "folder", nargs="+", metavar="DIR", help="the ComfyUI folder, or the portable folder that holds it"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from flash_attn_rocm.integrations.comfyui import installer

    try:
        custom_nodes = installer.find_custom_nodes(" ".join(options.folder))
        report = installer.install(custom_nodes) if options.action == "install" else installer.uninstall(custom_nodes)
    except (installer.RefusalError, OSError) as error:
        print(f"Cannot {options.action}: {error}", file=sys.stderr)
        return 1
    # A redirected stream on Windows has a code page, which the folder's name may not fit.
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(report).encode(encoding, "backslashreplace").decode(encoding))
    return 0
