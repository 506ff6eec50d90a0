"""With the node pack installed and nothing else changed, all attention is ours. What a user chose still wins."""

import re
import shutil
import sys

import pytest
import torch
from support.routes import routed

from comfyui.test_startup import FLAG, TESTS, add_node, start, start_up_line
from flash_attn_rocm import scaled_dot_product_attention
from flash_attn_rocm.integrations import host, sdpa_leftovers, torch_backends
from flash_attn_rocm.integrations.comfyui import settings

PLAIN_CALLS = ("model", "text encoder", "model on the CPU", "vae", "sdpa")


def probe(root, *flags, **variables):
    add_node(root, "Probe", (TESTS / "comfyui" / "samples" / "probing_node.py").read_text())
    found, log = start(root, *flags, **variables)
    return found["prompt"], log


@pytest.mark.parametrize("flags", [(), ("--trusts-sdpa",), (FLAG,)], ids=["rdna2", "rdna3", "flag"])
def test_every_call_is_ours_and_the_rest_goes_where_it_would_have(root, flags):
    found, log = probe(root, *flags)
    trusts = "--trusts-sdpa" in flags
    own, small = ("pytorch", "pytorch") if trusts else ("sub_quad", "basic")
    assert found == dict.fromkeys(PLAIN_CALLS, "ours") | {
        "model, fp64": f"{own} for dtype",
        "text encoder, fp64": f"{small} for dtype",
        "vae, fp64": "normal for dtype",
        "model, new option": f"{own} for arguments",
        "compiled model": "ours",
        "compiled, with another node": "ours",
        "pickled": "ours",
        "back end node": "pytorch for switched off",
        "checkpoint's choice": "basic for override",
        "our node": "ours",
        "our node, after a back end node": "ours",
        "off": f"{own} for switched off",
        "off, sdpa": "for switched off",
        "off, compiled": "for switched off",
        "off, another thread": f"{own} for switched off",
        "off, then on": "ours",
        "vae off": "normal for switched off",
        "vae off, then on": "ours",
        "fused budget": True,
        "fused budget when off": trusts,
    }
    assert log.startswith(start_up_line("for all attention"))
    lines = re.findall(r"INFO flash_attn_rocm: (.*)", log)
    assert re.fullmatch(
        r"12 attention calls ran on the CPU \(\w+: 12\); "
        r"11 went to PyTorch \(switched off: 6, dtype: 3, arguments: 1, override: 1\)\.",
        lines[0],
    )
    assert lines[1:] == ["no attention call ran on our kernels; none went to PyTorch."]  # A prompt that fails.


@pytest.mark.parametrize(
    ("flags", "value", "own", "why"),
    [
        (["--use-pytorch-cross-attention"], "", "pytorch", "--use-pytorch-cross-attention asks for another attention"),
        (
            ["--use-split-cross-attention"],
            "on",
            "split_cross",
            "--use-split-cross-attention asks for another attention",
        ),
        (["--use-sage-attention"], "", "sage", "--use-sage-attention asks for another attention"),
        ([], ' "OFF" ', "sub_quad", f"{settings.VARIABLE} is OFF"),
        (
            [],
            "never",
            "sub_quad",
            f'{settings.VARIABLE} is "never"; it must be one of 1, on, true, yes, 0, off, false, no, int8',
        ),
    ],
    ids=["pytorch", "split", "sage", "switch", "misspelt switch"],
)
def test_a_flag_or_the_switch_leaves_only_the_nodes(root, flags, value, own, why):
    found, log = probe(root, *flags, **{settings.VARIABLE: value})
    assert not any("ours" in found[name] or "for" in found[name] for name in PLAIN_CALLS)
    assert (found["model"], found["off"], found["our node"]) == (own, own, "ours")
    assert found["fused budget"] == (own == "pytorch")
    assert log.startswith(start_up_line(f"only through its nodes, since {why}"))


def test_the_variable_turns_8_bits_on_and_short_calls_stay_exact(root):
    found, log = probe(root, **{settings.VARIABLE: ' "INT8" '})
    assert [found[name] for name in (*PLAIN_CALLS, "compiled model")] == ["ours"] * 6
    assert log.startswith(start_up_line("for all attention, in 8 bits where that is faster"))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("tokens", "size", "trains", "is_asked", "in_8_bits"),
    [
        (1024, 64, False, True, True),
        (1024, 64, False, False, False),
        (1023, 64, False, True, False),
        (1024, 136, False, True, False),
        (1024, 64, True, True, False),
    ],
)
@pytest.mark.usefixtures("cpu_runs_8_bits")
def test_which_calls_the_variable_reaches(monkeypatch, tokens, size, trains, is_asked, in_8_bits, is_compiled):
    monkeypatch.setattr(host, "policy", host.Policy(True, int8=is_asked))
    torch.compiler.reset()
    attend = torch.compile(scaled_dot_product_attention, backend="eager", fullgraph=True, disable=not is_compiled)
    q, k, v = torch.randn(3, 1, 2, tokens, size, requires_grad=trains)
    with routed() as (ran, handed_over):
        out = attend(q, k, v, is_causal=True)
    assert (any("int8" in name for name in ran), bool(handed_over)) == (in_8_bits, False)
    exact = torch_backends.torch_sdpa(q, k, v, is_causal=True)
    assert (out - exact).norm() <= (0.016 if in_8_bits else 1e-5) * exact.norm()


def test_the_flag_for_our_own_sageattention_keeps_the_models_and_leaves_us_the_rest(root):
    (root / "packages" / "sageattention.py").write_text("import flash_attn_rocm")
    found, _ = probe(root, "--use-sage-attention")
    assert [found[name] for name in ("model", "text encoder", "vae", "sdpa")] == ["sage", "ours", "ours", "ours"]
    assert (found["off"], found["back end node"]) == ("sub_quad for switched off", "pytorch for switched off")
    assert found["fused budget"]


def test_a_comfyui_that_we_do_not_know_starts_as_it_is(root):
    shutil.copytree(TESTS / "comfyui" / "stand_in", root / "packages", dirs_exist_ok=True)
    file = root / "packages" / "comfy" / "model_management.py"
    file.write_text(file.read_text() + "\ndel pytorch_attention_enabled_vae\n")
    found, log = probe(root)
    assert (found["model"], found["vae"], found["sdpa"], found["fused budget"]) == ("sub_quad", "normal", "", False)
    assert re.match(r"INFO .* only through its nodes, since .*pytorch_attention_enabled_vae", log)


@pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ("none", "INFO .* uses the gfx1030 vector kernels on Simulated Radeon .cuda:0., for all attention"),
        ("wrong", "WARNING .* leaves attention to ComfyUI: .*wrong"),
        ("crash", "WARNING .* leaves attention to ComfyUI: the check of its kernels ended its process, with status -6"),
    ],
)
def test_it_engages_only_on_a_gpu_that_passes_its_check(root, fault, line):
    from comfyui import faked_radeon

    variables = faked_radeon.install(root / "packages", "gfx1030", fault)
    found, log = start(root, "--device=cuda:0", **variables)
    assert re.fullmatch(f"{line}.*\n", log)
    assert found["fused budget"] == (fault == "none")


@pytest.mark.parametrize("reason", ["dtype", "switched off"])
@pytest.mark.parametrize("mask_shape", [None, "causal", (9,), (1, 9), (7, 9), (2, 1, 7, 9), (4, 1, 1)])
def test_where_comfyui_avoids_sdpa_what_we_cannot_serve_is_sliced_and_unfused(monkeypatch, mask_shape, reason):
    q, (k, v) = torch.randn(2, 4, 7, 8).double(), torch.randn(2, 2, 2, 9, 8).double()
    options = {"is_causal": mask_shape == "causal", "scale": 0.3, "enable_gqa": True}
    options["attn_mask"] = torch.randn(mask_shape).double() if isinstance(mask_shape, tuple) else None
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch_backends.torch_sdpa(q, k, v, **options)
    seen, real = [], torch_backends.torch_sdpa

    def watched(queries, *arguments, **keywords):
        seen.append((queries.shape[-2], torch_backends.only_math_is_enabled()))
        return real(queries, *arguments, **keywords)

    monkeypatch.setattr(torch_backends, "torch_sdpa", watched)
    monkeypatch.setattr(sdpa_leftovers, "_SCORES_PER_SLICE", 2 * 4 * 3 * 9)
    monkeypatch.setattr(host, "policy", host.Policy(True, is_switched_off=reason != "dtype", avoids_sdpa=True))
    with routed() as (_, handed_over):
        torch.testing.assert_close(scaled_dot_product_attention(q, k, v, **options), expected)
    assert (seen, dict(handed_over)) == ([(3, True), (3, True), (1, True)], {reason: 1})
