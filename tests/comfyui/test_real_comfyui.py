"""A real ComfyUI, through its main.py, node loader and HTTP API, against its own PyTorch attention."""

import functools
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest

from comfyui import faked_radeon, real_server
from flash_attn_rocm.integrations.comfyui import installer, settings

pytestmark = pytest.mark.skipif(
    not os.environ.get(real_server.FOLDER_VARIABLE),
    reason=f"needs ComfyUI; set {real_server.FOLDER_VARIABLE} to its folder",
)
STEPS = 2
ATTENTION_CALLS = {
    "sd15": 10,
    "sd3": 3,
    "flux": 2,
    "wan": 2,
    "qwen_image": 1,
    "ernie": 1,
    "ace": 1,
}  # In one pass through each tiny model.
FP32_TOLERANCE = 2e-5


@pytest.fixture(scope="module")
def pytorch(tmp_path_factory):
    with real_server.serve(tmp_path_factory.mktemp("pytorch"), "--use-pytorch-cross-attention") as server:
        yield server


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    with real_server.serve(tmp_path_factory.mktemp("default")) as server:
        yield server


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    with real_server.serve(tmp_path_factory.mktemp("flag"), "--use-flash-attention") as server:
        yield server


def sample(server, name, *patches, dtype="float32", controlled=False):
    graph, model = {"load": ("tiny_model", {"name": name, "dtype": dtype})}, "load"
    for index, (kind, inputs) in enumerate(patches):
        graph[f"patch{index}"], model = (kind, {"model": [model, 0], **inputs}), f"patch{index}"
    links = {"model": [model, 0], "positive": ["load", 1], "negative": ["load", 2], "latent_image": ["load", 3]}
    if controlled:
        inputs = {"conditioning": ["load", 1], "control_net": ["net", 0], "image": ["net", 1], "strength": 1}
        graph |= {"net": ("tiny_control_net", {}), "control": ("ControlNetApply", inputs)}
        links["positive"] = ["control", 0]
    steps = {"seed": 1, "steps": STEPS, "cfg": 2, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    return server.run({**graph, "sample": ("KSampler", links | steps)}, "sample")


def error(result, expected):
    assert result.shape == expected.shape
    value = ((result - expected).norm() / expected.norm()).item()
    print(f"relative error {value:.2g}")
    return value


OUR_NODE = ("FlashAttnRocmModel", {})
PYTORCH_NODE = ("ModelAttentionBackend", {"attention": "pytorch attention"})


OFF_NODE = ("FlashAttnRocmModel", {"enabled": False})


def round_trip(server, name, **node):
    vae = "patch" if node else "load"
    graph = {
        "load": ("tiny_vae", {"name": name}),
        "patch": ("FlashAttnRocmVAE", {"vae": ["load", 0], **node}),
        "encode": ("VAEEncode", {"vae": [vae, 0], "pixels": ["load", 1]}),
        "decode": ("VAEDecode", {"vae": [vae, 0], "samples": ["encode", 0]}),
    }
    return server.run(graph, "decode")


def one_node(kind, **inputs):
    return lambda server: server.run({"node": (kind, inputs)}, "node")


PARTS = {  # How to run each, and its attention calls.
    **{name: (functools.partial(sample, name=name), STEPS * calls) for name, calls in ATTENTION_CALLS.items()},
    "controlnet": (functools.partial(sample, name="sd15", controlled=True), STEPS * (10 + 6)),
    "clip": (one_node("tiny_text_encoder", name="clip"), 2),
    "t5": (one_node("tiny_text_encoder", name="t5"), 2),
    "sd vae": (functools.partial(round_trip, name="sd"), 2),
    "wan vae": (functools.partial(round_trip, name="wan"), 4),
}
OTHER_PACKS = {"RES4LYF": 1, "WanVideoWrapper": 1, "SeedVR2": 2}


def check_default(default, pytorch, run, calls):
    (result, kernels), (expected, under_the_flag) = run(default), run(pytorch)
    assert (kernels.total(), under_the_flag.total()) == (calls, 0)
    assert error(result, expected) < FP32_TOLERANCE
    assert re.fullmatch(f"{calls} attention calls? ran on the CPU .*; none went to PyTorch.", default.last_count())


@pytest.mark.parametrize("part", PARTS)
def test_with_no_flag_and_no_node_every_part_runs_on_our_kernels(default, pytorch, part):
    check_default(default, pytorch, *PARTS[part])


@pytest.mark.parametrize("pack", OTHER_PACKS)
def test_so_does_the_attention_of_other_packs(default, pytorch, pack):
    if not any(pack.lower() in folder.name.lower() for folder in real_server.other_packs()):
        pytest.skip(f"needs {pack} in the folder that {real_server.NODES_VARIABLE} names")
    check_default(default, pytorch, one_node("attend_in_node_pack", pack=pack), OTHER_PACKS[pack])


@pytest.mark.parametrize(
    ("run", "calls"),
    [
        (lambda server: sample(server, "ernie", OFF_NODE), STEPS),
        (lambda server: sample(server, "sd15", OFF_NODE, controlled=True), PARTS["controlnet"][1]),
        (lambda server: sample(server, "flux", PYTORCH_NODE), 2 * STEPS),
        (lambda server: round_trip(server, "wan", enabled=False), 4),
    ],
    ids=["model", "model with a controlnet", "core node", "vae"],
)
def test_a_node_switches_us_off(default, pytorch, run, calls):
    result, kernels = run(default)
    assert not kernels
    assert default.last_count().endswith(f"{calls} went to PyTorch (switched off: {calls}).")
    assert error(result, run(pytorch)[0]) < FP32_TOLERANCE


def test_what_we_cannot_serve_gets_comfyuis_own_attention(default, pytorch):
    result, kernels = sample(default, "sd15", dtype="float64")
    assert not kernels
    assert default.last_count().endswith(f"(dtype: {STEPS * 10}).")
    assert error(result, sample(pytorch, "sd15")[0]) < FP32_TOLERANCE


@pytest.mark.skipif(sys.platform != "linux", reason="the lane simulator needs Linux")
@pytest.mark.parametrize(
    ("target", "fault", "switch"),
    [("gfx1030", "none", ""), ("gfx1102", "none", ""), ("gfx1030", "wrong", ""), ("gfx1102", "none", "off")],
)
def test_memory_is_budgeted_for_fused_attention_on_a_faked_radeon(tmp_path, target, fault, switch):
    command = [word for word in real_server.command(tmp_path, "--quick-test-for-ci") if word != "--cpu"]
    shutil.copy(Path(__file__).with_name("samples") / "memory_estimates.py", tmp_path / "custom_nodes")
    environment = real_server.environment() | faked_radeon.install(tmp_path / "site", target, fault)
    environment |= {"PYTHONPATH": f"{tmp_path / 'site'}:{environment['PYTHONPATH']}", settings.VARIABLE: switch}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert f"AMD arch: {target}" in done.stderr
    is_on = fault == "none" and not switch
    assert f"GiB for Flux and Wan: {'1.0 5.9' if is_on else '7.4 44.2'}" in done.stderr, done.stderr
    assert ("for all attention" in done.stderr) == is_on


@pytest.mark.parametrize("name", [name for name in ATTENTION_CALLS if name not in ("ernie", "ace")])
def test_the_model_node_matches_pytorch(pytorch, name):
    result, kernels = sample(pytorch, name, OUR_NODE)
    expected, unpatched_kernels = sample(pytorch, name)
    assert kernels.total() == STEPS * ATTENTION_CALLS[name]
    assert not unpatched_kernels
    assert not pytorch.report["fallbacks"]
    assert error(result, expected) < FP32_TOLERANCE


def test_the_model_node_says_when_it_cannot_reach_a_model(pytorch):
    assert not sample(pytorch, "ernie", OUR_NODE)[1]
    assert pytorch.log().count("node saw no attention call") == 1


@pytest.mark.parametrize(("name", "dtype"), [("sd15", "float16"), ("flux", "bfloat16"), ("qwen_image", "bfloat16")])
def test_16_bit_models_are_as_close_to_fp32_as_with_pytorch(pytorch, name, dtype):
    exact, _ = sample(pytorch, name)
    theirs, _ = sample(pytorch, name, dtype=dtype)
    ours, kernels = sample(pytorch, name, OUR_NODE, dtype=dtype)
    assert kernels.total() == STEPS * ATTENTION_CALLS[name]
    assert all(kernel.endswith("16") for kernel in kernels)
    assert error(ours, exact) < 2 * error(theirs, exact)


@pytest.mark.parametrize(
    ("patches", "ours_runs"), [((PYTORCH_NODE, OUR_NODE), True), ((OUR_NODE, PYTORCH_NODE), False)]
)
def test_beside_the_core_back_end_node_the_last_one_wins(pytorch, patches, ours_runs):
    _, kernels = sample(pytorch, "flux", *patches)
    assert bool(kernels) == ours_runs


@pytest.mark.parametrize("compiled", [False, True])
def test_tensor_containers(pytorch, compiled):
    def attend(model):
        graph = {
            "load": ("tiny_model", {"name": "wan", "dtype": "float32"}),
            "patch": ("FlashAttnRocmModel", {"model": ["load", 0]}),
            "attend": ("attend_to_containers", {"model": [model, 0], "compiled": compiled}),
        }
        return pytorch.run(graph, "attend")

    result, kernels = attend("patch")
    assert kernels.total() == 1
    assert error(result, attend("load")[0]) < FP32_TOLERANCE


@pytest.mark.parametrize("name", ["sd15", "flux", "wan", "qwen_image"])
def test_the_flag_matches_pytorch(pytorch, flagged, name):
    result, kernels = sample(flagged, name)
    assert kernels.total() == STEPS * ATTENTION_CALLS[name]
    assert error(result, sample(pytorch, name)[0]) < FP32_TOLERANCE
    assert flagged.report["flash_attn is visible"]
    assert not pytorch.report["flash_attn is visible"]


@pytest.mark.parametrize(("name", "calls"), [("sd", 2), ("wan", 4)])
def test_the_vae_node_matches_pytorch_and_leaves_its_input_alone(pytorch, name, calls):
    result, kernels = round_trip(pytorch, name, enabled=True)
    expected, unpatched_kernels = round_trip(pytorch, name)  # The same weights, from ComfyUI's cache.
    assert kernels.total() == calls
    assert not unpatched_kernels
    assert expected.std() > 0.05
    assert error(result, expected) < FP32_TOLERANCE


def sparse_line(server):
    return re.findall(r"flash_attn_rocm sparse attention (.*)", server.log())[-1]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_sparse_node_approximates_after_the_dense_start_and_only_its_own_model(default, compiled):
    patches = [("FlashAttnRocmSparse", {"quality": " Accurate ", "dense_start": 0.5})]
    patches += [("compile_model", {})] * compiled
    result, kernels = sample(default, "long wan", *patches)
    print(line := sparse_line(default))
    expected, unpatched_kernels = sample(default, "long wan")
    assert sum(calls for name, calls in kernels.items() if "sparse" in name) == 1
    assert not any("sparse" in name for name in unpatched_kernels)
    assert re.match(r"\(accurate\): 1 of 4 calls ran sparse and .* \(dense start: 2, cross-attention: 1\)", line)
    assert FP32_TOLERANCE < error(result, expected) < 0.2


def test_the_sparse_node_says_when_it_has_changed_nothing(default):
    result, _ = sample(default, "flux", ("FlashAttnRocmSparse", {}))
    assert sparse_line(default) == "(balanced): nothing ran sparse (dense start: 2, under 4096 tokens: 2)."
    assert error(result, sample(default, "flux")[0]) == 0


@pytest.mark.parametrize(
    ("name", "conditioning"),
    [
        ("wan with references", 1152 + 144),
        ("hunyuan", 11 + 1152),
        ("hunyuan15", 11 + 5),
        ("ltx", 1152),
        ("mochi", 7),
        ("cosmos", 0),
        ("kandinsky", 0),
        ("cogvideo", 11),
        ("minimax", 11 + 16 + 18),
        ("flux", 11 + 1152),
        ("qwen_image", 11 + 1152),
    ],
)
def test_the_sparse_node_protects_exactly_the_conditioning(default, name, conditioning):
    graph = {
        "load": ("tiny_model", {"name": f"long {name}", "dtype": "float32"}),
        "patch": ("FlashAttnRocmSparse", {"model": ["load", 0], "dense_start": 0}),
        "find": ("find_conditioning", {"model": ["patch", 0], "positive": ["load", 1], "latent": ["load", 3]}),
    }
    (is_protected, is_conditioning), kernels = default.run(graph, "find")
    assert is_protected.equal(is_conditioning)
    assert is_protected.sum() == conditioning
    assert any("sparse" in kernel for kernel in kernels)


def test_start_up_logs_one_line_and_no_complaint(pytorch, flagged, default):
    only_nodes = "only through its nodes, since --use-pytorch-cross-attention asks for another attention."
    for server, routes in ((pytorch, only_nodes), (flagged, "for all attention."), (default, "for all attention.")):
        (line,) = (line for line in server.log().splitlines() if re.search(r"flash_attn_rocm \d", line))
        assert line.endswith(f"uses the CPU kernels, {routes}")
        assert "Flash Attention failed" not in server.log()
        assert "Torch already imported" not in server.log()


def test_the_example_workflow_is_offered_and_fits_the_nodes(pytorch):
    (title,) = pytorch.ask("/workflow_templates")[installer.FOLDER]
    workflow = pytorch.ask(f"/api/workflow_templates/{installer.FOLDER}/{urllib.parse.quote(title)}.json")
    for node in workflow["nodes"]:
        known = pytorch.ask(f"/object_info/{node['type']}")[node["type"]]
        assert [output["type"] for output in node["outputs"]] == known["output"][: len(node["outputs"])]
        assert all(known["input"]["required"][slot["name"]][0] == slot["type"] for slot in node["inputs"])


@pytest.mark.parametrize("lost", ["_C.*", "prestartup.py"])
def test_a_broken_install_does_not_stop_it(tmp_path, lost):
    package = tmp_path / "packages" / "flash_attn_rocm"
    shutil.copytree(real_server.PACKAGE_PARENT / package.name, package, ignore=shutil.ignore_patterns(lost))
    command = real_server.command(tmp_path, "--use-flash-attention", "--quick-test-for-ci")
    environment = real_server.environment(package.parent)
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert ("cannot load its extension" if lost == "_C.*" else "flash_attn_rocm is off") in done.stderr
    assert "Using sub quadratic" in done.stderr
