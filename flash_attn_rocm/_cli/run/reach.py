"""Makes each Python that a program starts, and the program's own, import startup/_flash_attn_rocm_hook.py first."""

import contextlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_STARTUP = str(Path(__file__).resolve().with_name("startup"))
_TABLE, _PREFIX = "FLASH_ATTN_ROCM_RUN_TABLE", "FLASH_ATTN_ROCM_RUN_PREFIX"  # The hook reads both.
_PTH = "flash_attn_rocm-run-{}.pth"


@contextlib.contextmanager
def environment(table: str) -> Iterator[dict[str, str]]:
    """Yield the program's environment, which works until the block ends."""
    if sys.flags.no_site:
        raise ValueError("this Python runs without its site module, which applies the patch; leave out -S")
    variables = os.environ | {_TABLE: table, _PREFIX: sys.prefix}
    if not (sys.flags.ignore_environment or os.pathsep in _STARTUP):
        yield variables | {"PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))}
    else:
        with _pth_file(table):
            yield variables


@contextlib.contextmanager
def _pth_file(table: str) -> Iterator[None]:
    """Windows' portable Python ignores PYTHONPATH, but reads .pth files. This one does nothing outside this run."""
    folder = Path(sysconfig.get_path("purelib"))
    if sys.platform == "win32":  # Closing the window leaves one behind. Those in use are open, and so stay.
        for earlier in folder.glob(_PTH.format("*")):
            _try_to_remove(earlier)
    path = folder / _PTH.format(os.urandom(8).hex())
    steps = f"sys.path.insert(0, {_STARTUP!a}), __import__('_flash_attn_rocm_hook'), sys.path.remove({_STARTUP!a})"
    try:
        file = path.open("x", encoding="ascii")
    except OSError as error:
        raise OSError(f"PYTHONPATH cannot carry the patch into this Python, and neither can a file: {error}") from None
    try:
        with file:
            print(f"import os, sys; os.environ.get({_TABLE!a}) == {table!a} and ({steps})", file=file, flush=True)
            yield
    finally:
        _try_to_remove(path)


def _try_to_remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
