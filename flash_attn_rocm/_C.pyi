def register_ops() -> None:
    """Register the ops `flash_attn_rocm::*_out` with the torch that is already imported."""

def leave_torch_threads() -> None:
    """Make the CPU back end start threads of its own from now on. No call may be running."""

def open_gpu(index: int, target: str, multiprocessors: int, code_object_directory: bytes, /) -> None:
    """Let the ops run on torch's device `index`."""

def workspace(
    backward: bool,
    index: int,
    far_dtype: int,
    batch: int,
    query_length: int,
    key_length: int,
    query_heads: int,
    key_heads: int,
    head_size: int,
    value_head_size: int,
    causal: bool,
    window_left: int,
    window_right: int,
    tiling: int,
    splits: int = 0,
    page_size: int = 0,
    block_table_columns: int = 0,
    packed: int = False,
    total_queries: int = 0,
    total_keys: int = 0,
    /,
) -> int:
    """Return the bytes of workspace that a pass needs on an open GPU."""

def direct_problem(
    q: int, k: int, v: int, softmax_scale: float, softcap: float, causal: bool, window_size: tuple[int, int], /
) -> bytes | None:
    """Return the problem for direct_forward, or None if the op or the core would refuse it.

    q, k and v are the `_cdata` of live tensors, and q is on the CPU or a GPU.
    """

def direct_forward(
    problem: bytes,
    index: int,
    tiling: int,
    stream: int,
    threads: int,
    out: int,
    lse: int,
    workspace: int = 0,
    workspace_bytes: int = 0,
    /,
) -> int:
    """Run the pass on an open GPU, or on the CPU if `index` is -1, and return 0.

    If it needs a workspace and has none, run nothing and return the bytes. The addresses are trusted as in the C API:
    `out` and `lse`, which may be 0, are contiguous, and the problem's tensors are still alive.
    """

def kernel_calls(index: int, /) -> tuple[str, int] | None:
    """Return the name and the call count of the index-th kernel used so far, or None past the last."""
