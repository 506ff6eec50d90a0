"""A real ComfyUI, through its main.py, node loader and HTTP API, against its own PyTorch attention."""

import os
import shutil
import subprocess
import urllib.parse

import pytest

from comfyui import real_server
from flash_attn_rocm.integrations.comfyui import installer

pytestmark = pytest.mark.skipif(
    not os.environ.get(real_server.FOLDER_VARIABLE),
    reason=f"needs ComfyUI; set {real_server.FOLDER_VARIABLE} to its folder",
)
STEPS = 2
ATTENTION_CALLS = {"sd15": 10, "flux": 2, "wan": 2, "qwen_image": 1}  # In one pass through each tiny model.
FP32_TOLERANCE = 2e-5


@pytest.fixture(scope="module")
def pytorch(tmp_path_factory):
    with real_server.serve(tmp_path_factory.mktemp("pytorch"), "--use-pytorch-cross-attention") as server:
        yield server


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    with real_server.serve(tmp_path_factory.mktemp("flag"), "--use-flash-attention") as server:
        yield server


def sample(server, name, *patches, dtype="float32"):
    graph, model = {"load": ("tiny_model", {"name": name, "dtype": dtype})}, "load"
    for index, (kind, inputs) in enumerate(patches):
        graph[f"patch{index}"], model = (kind, {"model": [model, 0], **inputs}), f"patch{index}"
    links = {"model": [model, 0], "positive": ["load", 1], "negative": ["load", 2], "latent_image": ["load", 3]}
    settings = {"seed": 1, "steps": STEPS, "cfg": 2, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    return server.run({**graph, "sample": ("KSampler", links | settings)}, "sample")


def error(result, expected):
    assert result.shape == expected.shape
    value = ((result - expected).norm() / expected.norm()).item()
    print(f"relative error {value:.2g}")
    return value


OUR_NODE = ("FlashAttnRocmModel", {})
PYTORCH_NODE = ("ModelAttentionBackend", {"attention": "pytorch attention"})


@pytest.mark.parametrize("name", ATTENTION_CALLS)
def test_the_model_node_matches_pytorch(pytorch, name):
    result, kernels = sample(pytorch, name, OUR_NODE)
    expected, unpatched_kernels = sample(pytorch, name)
    assert kernels.total() == STEPS * ATTENTION_CALLS[name]
    assert not unpatched_kernels
    assert not pytorch.report["fallbacks"]
    assert error(result, expected) < FP32_TOLERANCE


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


@pytest.mark.parametrize("name", ["sd15", "flux", "wan"])
def test_the_flag_matches_pytorch(pytorch, flagged, name):
    result, kernels = sample(flagged, name)
    assert kernels.total() == STEPS * ATTENTION_CALLS[name]
    assert error(result, sample(pytorch, name)[0]) < FP32_TOLERANCE
    assert flagged.report["flash_attn is visible"]
    assert not pytorch.report["flash_attn is visible"]


def test_under_the_flag_masked_calls_need_the_node(pytorch, flagged):
    assert not sample(flagged, "qwen_image")[1]
    result, kernels = sample(flagged, "qwen_image", OUR_NODE)
    assert kernels.total() == STEPS
    assert error(result, sample(pytorch, "qwen_image")[0]) < FP32_TOLERANCE


@pytest.mark.parametrize(("name", "calls"), [("sd", 2), ("wan", 4)])
def test_the_vae_node_matches_pytorch_and_leaves_its_input_alone(pytorch, name, calls):
    def round_trip(vae):
        graph = {
            "load": ("tiny_vae", {"name": name}),
            "patch": ("FlashAttnRocmVAE", {"vae": ["load", 0]}),
            "encode": ("VAEEncode", {"vae": [vae, 0], "pixels": ["load", 1]}),
            "decode": ("VAEDecode", {"vae": [vae, 0], "samples": ["encode", 0]}),
        }
        return pytorch.run(graph, "decode")

    result, kernels = round_trip("patch")
    expected, unpatched_kernels = round_trip("load")  # The same weights, from ComfyUI's cache.
    assert kernels.total() == calls
    assert not unpatched_kernels
    assert expected.std() > 0.05
    assert error(result, expected) < FP32_TOLERANCE


def test_start_up_logs_one_line_and_no_complaint(pytorch, flagged):
    for server, routes in ((pytorch, "its nodes."), (flagged, "its nodes and --use-flash-attention.")):
        (line,) = (line for line in server.log().splitlines() if "flash_attn_rocm " in line)
        assert line.endswith(f"uses the CPU kernels, through {routes}")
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
