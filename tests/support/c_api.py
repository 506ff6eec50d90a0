"""csrc/include/flash_attn_rocm.h through ctypes, as the extension exports it."""

import ctypes
import os
from ctypes import byref, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

import torch

from flash_attn_rocm._manifest import MASK_BLOCK
from flash_attn_rocm._native.extension import native
from flash_attn_rocm._native.layout import in_aligned_chunks

CORE = ctypes.CDLL(native.__file__)

OK, INVALID_ARGUMENT, UNSUPPORTED_DEVICE, RUNTIME_ERROR, OUT_OF_MEMORY = range(5)
DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.bool: 3}
DTYPE_NAMED = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def _fields(*groups):
    return [(name, kind) for names, kind in groups for name in names.split()]


class DeviceInfo(ctypes.Structure):
    _fields_ = _fields(
        ("struct_size", c_size_t),
        ("target code_object_directory runtime_library", c_char_p),
        ("index multiprocessors", c_int32),
    )


class Tensor(ctypes.Structure):
    _fields_ = _fields(("data", c_void_p), ("batch_stride token_stride head_stride", c_int64))


class Mask(ctypes.Structure):
    _fields_ = _fields(
        ("data", c_void_p), ("batch_stride head_stride query_stride key_stride", c_int64), ("dtype", c_int32)
    )


class ForwardArgs(ctypes.Structure):
    _fields_ = _fields(
        ("struct_size", c_size_t),
        ("batch query_length key_length query_heads key_heads head_size value_head_size", c_int64),
        ("dtype causal", c_int32),
        ("window_left window_right", c_int64),
        ("softmax_scale softcap", c_float),
        ("alibi_slopes", c_void_p),
        ("alibi_batch_stride", c_int64),
        ("mask", Mask),
        ("q k v out", Tensor),
        ("lse stream workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("parallel_for", c_void_p),
        ("threads", c_int64),
        ("uncounted", c_int32),
        ("splits", c_int64),
        ("lse_remainder", c_void_p),
        ("dropout_p", c_float),
        ("dropout_seed query_offsets key_offsets", c_void_p),
        ("total_queries total_keys", c_int64),
        ("key_starts key_lengths", c_void_p),
        ("appended_keys", c_int64),
        ("key_batches", c_void_p),
        ("cache_entries", c_int64),
        ("block_table", c_void_p),
        ("block_table_stride page_size tiling", c_int64),
        ("out_remainder", c_void_p),
        ("block_table_columns", c_int64),
        ("sinks", c_void_p),
        ("block_mask", Mask),
        ("keep", c_float),
        ("protected_queries protected_keys", c_void_p),
        ("always_prepares int8", c_int64),
    )


class BackwardArgs(ctypes.Structure):
    _fields_ = _fields(
        ("struct_size", c_size_t),
        ("forward", ctypes.POINTER(ForwardArgs)),
        ("out_gradient", Tensor),
        ("lse_gradient", c_void_p),
        ("q_gradient k_gradient v_gradient", Tensor),
        ("splits", c_int64),
        ("has_all_keys", c_int32),
        ("sink_gradients", c_void_p),
    )


class AppendArgs(ctypes.Structure):
    _fields_ = _fields(
        ("struct_size", c_size_t),
        ("forward", ctypes.POINTER(ForwardArgs)),
        ("new_k new_v", Tensor),
        ("rotary_cos rotary_sin", c_void_p),
        ("rotary_positions rotary_size", c_int64),
        ("rotary_interleaved", c_int32),
        ("rotated_q", Tensor),
    )


class FarError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def call(name, *arguments, core=CORE):
    """Call a function that returns a far_status and takes a far_error last."""
    error = ctypes.create_string_buffer(1024)
    if status := getattr(core, name)(*arguments, error):
        raise FarError(status, error.value.decode(errors="replace"))


# The arrays that options name, with their fields in ForwardArgs.
ARRAYS = {
    "dropout_seed": "dropout_seed",
    "sinks": "sinks",
    "out_remainder": "out_remainder",
    "lse_remainder": "lse_remainder",
    "cu_seqlens_q": "query_offsets",
    "cu_seqlens_k": "key_offsets",
    "cache_leftpad": "key_starts",
    "cache_seqlens": "key_lengths",
    "cache_batch_idx": "key_batches",
    "block_table": "block_table",
    "protected_queries": "protected_queries",
    "protected_keys": "protected_keys",
}


def describe_tensor(tensor, address):
    return Tensor() if tensor is None else Tensor(address(tensor), *tensor.stride()[:3])


def _describe_sequences(args, k, options):
    """A varlen batch comes as a batch of one, and a paged cache as a batch of pages."""
    table = options.get("block_table")
    if options.get("cu_seqlens_q") is not None:
        args.batch, args.total_queries = len(options["cu_seqlens_q"]) - 1, args.query_length
        args.total_keys = args.key_length if table is None else 0
        args.query_length, args.key_length = options["max_seqlen_q"], options["max_seqlen_k"]
    if table is not None or args.key_batches:
        args.cache_entries = len(k)
    if table is not None:
        args.block_table_stride, args.block_table_columns, args.page_size = table.stride(0), table.shape[1], k.shape[1]
        if not args.query_offsets:
            args.key_length = table.shape[1] * k.shape[1]


def forward_args(q, k, v, out, lse, /, address, **options):
    """Describe a call on tensors that the device can read as they are. `address(tensor)` is where it has each.

    Options have the names that the Python functions give them.
    """
    batch, query_length, heads, head_size = q.shape
    args = ForwardArgs(ctypes.sizeof(ForwardArgs), batch, query_length, k.shape[1], heads, k.shape[2], head_size)
    args.dtype, args.value_head_size = DTYPES[q.dtype], v.shape[3]
    args.window_left, args.window_right = options["window_size"]
    args.splits, args.tiling = options.get("num_splits", 0), options.get("tiling", 0)
    for name in ("softmax_scale", "causal", "softcap", "dropout_p", "appended_keys", "keep", "always_prepares", "int8"):
        setattr(args, name, options.get(name) or 0)
    args.q, args.k, args.v, args.out = (describe_tensor(x, address) for x in (q, k, v, out))
    args.lse = None if lse is None else address(lse)
    for name, field in ARRAYS.items():
        if options.get(name) is not None:
            setattr(args, field, address(options[name]))
    _describe_sequences(args, k, options)
    if (slopes := options.get("alibi_slopes")) is not None:
        args.alibi_slopes, args.alibi_batch_stride = address(slopes), slopes.expand(args.batch, heads).stride(0)
    for name, field, tokens in (("attn_mask", "mask", 1), ("block_mask", "block_mask", MASK_BLOCK)):
        if (mask := options.get(name)) is not None:
            strides = mask.expand(batch, heads, -(-query_length // tokens), -(-k.shape[1] // tokens)).stride()
            setattr(args, field, Mask(address(mask), *strides, DTYPES[mask.dtype]))
    return args


def backward_args(forward, out_gradient, lse_gradient, gradients, address):
    args = BackwardArgs(ctypes.sizeof(BackwardArgs), ctypes.pointer(forward), describe_tensor(out_gradient, address))
    args.lse_gradient = None if lse_gradient is None else address(lse_gradient)
    args.q_gradient, args.k_gradient, args.v_gradient = (describe_tensor(x, address) for x in gradients)
    return args


def append_args(forward, rotated_q, address, *, k, v, rotary_cos=None, rotary_sin=None, rotary_interleaved=True, **_):
    args = AppendArgs(
        ctypes.sizeof(AppendArgs), ctypes.pointer(forward), describe_tensor(k, address), describe_tensor(v, address)
    )
    if rotary_cos is not None:
        args.rotary_cos, args.rotary_sin = address(rotary_cos), address(rotary_sin)
        args.rotary_positions, args.rotary_size = len(rotary_cos), 2 * rotary_cos.shape[1]
        args.rotary_interleaved, args.rotated_q = rotary_interleaved, describe_tensor(rotated_q, address)
    return args


def _unwritten(like, shape=None, dtype=None):
    return like.new_full(like.shape if shape is None else shape, torch.nan, dtype=dtype)


def _with_defaults(q, options):
    options = dict(options)
    if options["softmax_scale"] is None:
        options["softmax_scale"] = q.shape[-1] ** -0.5
    if isinstance(options.get("cache_seqlens"), int):
        options["cache_seqlens"] = q.new_full([len(q)], options["cache_seqlens"], dtype=torch.int32)
    return options | {"appended_keys": options["k"].shape[1] if "k" in options else 0}


def _with_batch_axis(*tensors):
    return [x[None] if x.ndim == 3 else x for x in tensors]


class Device:
    """A far_device, closed on leaving a `with` block.

    Whole calls take a `memory`. Within `with memory`, `memory.address(tensor)` makes a tensor visible to the device,
    and `memory.finish()` waits for the work on `memory.stream`. Results and workspaces start as NaN.
    """

    def __init__(self, target, code_objects=None, runtime_library=None, index=0, multiprocessors=0, core=CORE):
        paths = (path and os.fsencode(path) for path in (code_objects, runtime_library))
        info = DeviceInfo(ctypes.sizeof(DeviceInfo), target.encode(), *paths, index, multiprocessors)
        self.target, self.handle = target.partition(":")[0], c_void_p()
        self.code_objects, self.core = code_objects, core
        call("far_device_open", byref(info), byref(self.handle), core=core)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.far_device_close(self.handle)

    def launch(self, name, args):
        """Call far_forward, far_backward or far_append."""
        call(f"far_{name}", self.handle, byref(args), core=self.core)

    def _finish(self, memory, name, args, forward, like):
        forward.stream, size = memory.stream, c_size_t()
        if name != "append":
            call(f"far_{name}_workspace", self.handle, byref(args), byref(size), core=self.core)
        workspace = _unwritten(like, [size.value // 4], torch.float32)
        forward.workspace, forward.workspace_bytes = memory.address(workspace), size.value
        self.launch(name, args)
        memory.finish()

    def _forward(self, memory, q, k, v, options):
        out = _unwritten(q, (*q.shape[:3], v.shape[3]))
        lse = _unwritten(q, (len(q), q.shape[2], q.shape[1]), torch.float32)
        with memory:
            args = forward_args(q, k, v, out, lse, memory.address, **options)
            self._finish(memory, "forward", args, args, q)
        return out, lse

    def append(self, memory, tensors, options):
        """Write options["k"] and options["v"] into the caches. Return q, rotated if there is a rotary table."""
        q, options = tensors[0], _with_defaults(tensors[0], options)
        rotated_q = _unwritten(q) if "rotary_cos" in options else q
        with memory:
            forward = forward_args(*tensors, None, None, memory.address, **options)
            self._finish(memory, "append", append_args(forward, rotated_q, memory.address, **options), forward, q)
        return rotated_q

    def attention(self, memory, tensors, options):
        """Return (out, lse) as flash_attn_func, flash_attn_varlen_func or flash_attn_with_kvcache would on a GPU."""
        q, k, v = _with_batch_axis(*tensors)
        if "k" in options:
            q = self.append(memory, tensors, options)
        out, lse = self._forward(memory, *map(in_aligned_chunks, (q, k, v)), _with_defaults(q, options))
        out = out[..., : v.shape[3]]
        return (out[0], lse[0]) if "cu_seqlens_q" in options else (out, lse)

    def gradients(self, memory, tensors, options, out_gradient, lse_gradient=None, between=None):
        """Run both passes, and return dq, dk, dv and any sinks' gradient. They keep each remainder that is not None.

        `between` may alter the row statistics, which it gets by name.
        """
        options = _with_defaults(tensors[0], options)
        q, k, v, out_gradient = map(in_aligned_chunks, _with_batch_axis(*tensors, out_gradient))
        rows = (len(q), q.shape[2], q.shape[1])
        options.setdefault("lse_remainder", _unwritten(q, rows, torch.float32))
        options.setdefault("out_remainder", None if q.dtype == torch.float32 else _unwritten(q, (*rows, v.shape[3])))
        out, lse = self._forward(memory, q, k, v, options)
        if between:
            between({"lse": lse, "lse_remainder": options["lse_remainder"]})
        gradients = [_unwritten(x) for x in (q, k, v)]
        shares = [] if options.get("sinks") is None else [_unwritten(lse)]
        with memory:
            forward = forward_args(q, k, v, out, lse, memory.address, **options)
            args = backward_args(forward, out_gradient, lse_gradient, gradients, memory.address)
            args.splits, args.has_all_keys = options.get("gradient_splits", 0), options.get("has_all_keys", True)
            args.sink_gradients = memory.address(*shares) if shares else None
            self._finish(memory, "backward", args, forward, q)
        cut = [gradient[..., : x.shape[-1]].view(x.shape) for gradient, x in zip(gradients, tensors, strict=True)]
        return cut + [each.sum((0, 2)) for each in shares]
