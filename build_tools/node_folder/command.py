"""`python -m flash_attn_rocm` for this folder: run it with ComfyUI's Python, as in `python command.py doctor`."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).absolute().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]
    try:
        _, notes = runpy.run_path(str(folder / "copies.py"))["choose"](folder)
    except ImportError as error:
        sys.exit(str(error))
    for note in notes:
        print(note, file=sys.stderr)

    sys.argv[0] = "flash-attn-rocm"  # Under this name the package does not import torch by itself.
    from flash_attn_rocm.__main__ import main

    sys.exit(main())
