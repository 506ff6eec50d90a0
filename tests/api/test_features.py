"""A feature runs only where it is declared: in the core, in the marshaller, and where a call is handed to PyTorch."""

import ctypes
import itertools
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import c_api
from support.common import c_compiler

from build_tools import ROOT, host, tables
from flash_attn_rocm import _manifest as manifest
from flash_attn_rocm._native import extension, passes
from flash_attn_rocm._native import options as record
from flash_attn_rocm._native.options import Options
from flash_attn_rocm._selection import choices
from flash_attn_rocm.integrations import routing, sdpa_backends
from flash_attn_rocm.integrations.comfyui import attention as comfyui

# ---- The core ----

SOMEWHERE = 16  # Nothing is read.
ASKS_FOR = {
    "causal": {"causal": 1},
    "window": {"window_left": 3},
    "any_scale": {"softmax_scale": -1.0},
    "key_mask": {"mask": c_api.Mask(SOMEWHERE, 0, 0, 0, 1, 3)},
    "row_mask": {"mask": c_api.Mask(SOMEWHERE, 0, 4096, 4096, 1, 3)},
    "block_mask": {"block_mask": c_api.Mask(SOMEWHERE, 0, 0, 64, 1, 3)},
    "sparse": {"keep": 0.5, "always_prepares": 1},
    "int8": {"int8": 2},
    "softcap": {"softcap": 5.0},
    "alibi": {"alibi_slopes": SOMEWHERE},
    "dropout": {"dropout_p": 0.5},
    "varlen": {"query_offsets": SOMEWHERE, "key_offsets": SOMEWHERE, "total_queries": 400, "total_keys": 4096},
    "cache": {"key_lengths": SOMEWHERE},
    "paged": {"block_table": SOMEWHERE, "page_size": 16, "cache_entries": 9},
    "splits": {"splits": 1},
    "sinks": {"sinks": SOMEWHERE},
}
TARGETS = ("cpu", "sm_80", "sm_90", *(family.targets[0] for family in manifest.AMD_FAMILIES))


def core_without(feature, folder, monkeypatch):
    """Build it from a manifest in which nothing declares the feature."""
    built, others = tables.manifest, ~manifest.features(feature)
    sources = {
        name: source._replace(entries=tuple(x._replace(supports=x.supports & others) for x in source.entries))
        for name, source in built.SOURCES.items()
    }
    usual_flags = host.include_flags()
    monkeypatch.setattr(built, "SOURCES", sources)
    monkeypatch.setattr(built, "PATHS", {name: bits & others for name, bits in built.PATHS.items()})
    files = [path for part in ("base", "plan", "hopper") for path in ROOT.glob(f"csrc/{part}/*.c")]
    files += [ROOT / "csrc/api/run.c", ROOT / "csrc/api/validate.c", Path(__file__).with_name("features_probe.c")]
    flags = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{tables.write(folder)}", *usual_flags]
    subprocess.run([*c_compiler(), *flags, *files, "-o", folder / "core.so"], check=True)
    return ctypes.CDLL(str(folder / "core.so"))


def refusal(core, target, which, fields, queries, size, dtype, tiling):
    args = c_api.ForwardArgs(
        ctypes.sizeof(c_api.ForwardArgs), 1, queries, 4096, 4, 2, size, size, dtype, 0, -1, -1, 0.1
    )
    args.tiling, args.appended_keys = tiling, int(which == passes.APPEND)
    for name, value in fields.items():
        setattr(args, name, value)
    error = ctypes.create_string_buffer(1024)
    return error.value.decode() if core.try_call(target.encode(), which, ctypes.byref(args), error) else None


def test_every_feature_is_tried():
    """The one that depends on the tile is tested with the launches, in on_simulator/test_large_offsets.py."""
    assert set(manifest.FEATURES) - set(ASKS_FOR) == {"long_strides"}


@pytest.mark.skipif(sys.platform != "linux", reason="builds a shared library")
@pytest.mark.parametrize("feature", ASKS_FOR)
def test_every_planner_and_the_cpu_refuse_an_undeclared_feature(feature, tmp_path, monkeypatch):
    core = core_without(feature, tmp_path, monkeypatch)
    for target, which, *problem in itertools.product(TARGETS, range(3), (1, 400), (64, 256, 512), (0, 2), (0, 1)):
        if feature in ("sparse", "int8") and problem[1] != 64:  # Such a call is exact.
            continue
        if feature == "int8" and target != "cpu" and not manifest.family_of(target).int8_header:
            continue
        if (problem[1] > 256 and (which == passes.BACKWARD or feature == "paged")) or (which, feature) == (
            passes.APPEND,
            "varlen",
        ):
            continue
        assert refusal(core, target, which, {}, *problem) is None
        assert refusal(core, target, which, ASKS_FOR[feature], *problem).endswith(f"supports all of: {feature}")


# ---- Python ----

X = torch.ones(1, 5, 2, 8)
INDICES = torch.zeros(1, dtype=torch.int32)
SETS = {
    "softmax_scale": 0.5,
    "causal": True,
    "window_size": (1, -1),
    "softcap": 5.0,
    "alibi_slopes": torch.ones(2),
    "sinks": torch.ones(2),
    "attn_mask": torch.zeros(5),
    "dropout_p": 0.5,
    "keep": 0.5,
    "int8": 1,
    **dict.fromkeys(("block_mask", "protected_queries", "protected_keys"), torch.ones(1, dtype=torch.bool)),
    **dict.fromkeys(("dropout_seed", "query_offsets", "key_offsets", "key_starts", "key_lengths"), INDICES),
    **dict.fromkeys(("key_batches", "block_table"), INDICES),
    **dict.fromkeys(("most_queries", "most_keys", "appended_keys", "splits"), 2),
}


def lacking(path):
    return [name for name, value in SETS.items() if record.needs(Options(**{name: value})) & ~manifest.PATHS[path]]


def test_each_option_asks_for_its_features():
    assert set(SETS) == set(record.NAMES) - set(record._RESOLVED)
    assert record.needs(Options()) == record.needs(Options(None, False, [-1, -7], 0)) == 0
    for name, value in SETS.items():
        features = [feature for feature, fields in manifest.FEATURES.items() if name in fields]
        assert features
        assert manifest.names_of(record.needs(Options(**{name: value}))) == features


def test_an_option_without_a_feature_suits_no_path():
    assert all(record._features_of("forgotten") & ~bits for bits in manifest.PATHS.values())


def test_the_marshaller_refuses_an_option_that_it_does_not_read():
    extended = NamedTuple("Extended", [*Options.__annotations__.items(), ("forgotten", int)])
    objects = extension._objects_to_bind()
    objects.option_names, objects.option_defaults = extended._fields, (*record.DEFAULTS, 0)
    extension.native.bind(objects)
    try:
        assert extension.native.forward(X, X, X, extended(*Options(), 0), passes.uncounted(), 0)[0].equal(X)
        with pytest.raises(extension.RefusedError, match="forgotten is set, and this call does not support it"):
            extension.native.forward(X, X, X, extended(*Options(), 1), passes.uncounted(), 0)
    finally:
        extension.native.bind(extension._objects_to_bind())


@pytest.mark.parametrize(
    ("path", "name"), [(path, name) for path in ("sdpa", "transformers") for name in lacking(path)]
)
def test_no_call_is_handed_to_a_fallback_that_lacks_its_feature(path, name):
    x, supported = X.double(), manifest.PATHS[path]  # No kernel takes it.
    assert (
        routing.attend(x, x, x, Options(), fallback=lambda: "handed over", fallback_supports=supported) == "handed over"
    )
    with pytest.raises(NotImplementedError, match="its fallback lacks"):
        routing.attend(x, x, x, Options(**{name: SETS[name]}), fallback=pytest.fail, fallback_supports=supported)


@pytest.mark.parametrize("name", ["window_size", "softcap", "alibi_slopes", "attn_mask"])
def test_comfyuis_flash_attn_func_keeps_what_its_fallback_lacks(name):
    x = X.double()
    assert comfyui.flash_attn_func(x, x, x).equal(x)
    with pytest.raises(TypeError, match=r"q has dtype torch\.float64"):
        comfyui.flash_attn_func(x, x, x, **{name: SETS[name]})


@pytest.mark.parametrize("name", lacking("sdpa"))
def test_nor_are_second_derivatives_taken_without_one(name):
    with pytest.raises(NotImplementedError, match="no second derivatives with"):
        sdpa_backends._attend_by_operators(X, X, X, Options(**{name: SETS[name]}))


def test_tuning_applies_only_with_the_features_that_were_timed(monkeypatch):
    monkeypatch.setattr(choices, "on_gpu", lambda _: choices.Tuning(48, {}))

    def class_with(features):
        use = (passes.FORWARD, 0, torch.float16, 64, 64, features, 0)
        return choices.class_of(use, (1, 24, 24, 4096, 4096, 4096), (0, 0, 0, 0), False)

    assert class_with(0) == "long fp16 d64"
    others = manifest.names_of(~manifest.PATHS["tuned"])
    assert "softcap" in others
    assert {class_with(manifest.features(name)) for name in others} == {None}
