"""The zip in a real ComfyUI, unpacked in each of the ways that users and their tools do it."""

import os
import subprocess

import pytest
from support.node_zips import unpack, write_zip

from comfyui import real_server
from flash_attn_rocm._machine import copies
from flash_attn_rocm.integrations.comfyui import installer

pytestmark = pytest.mark.skipif(
    not os.environ.get(real_server.FOLDER_VARIABLE),
    reason=f"needs ComfyUI; set {real_server.FOLDER_VARIABLE} to its folder",
)
VERSION = "999.0.0"  # No installed copy can stand in for it.
WITNESS = """
import torch, flash_attn_rocm
from comfy.ldm.modules import attention
from comfy_config import config_parser
from flash_attn_rocm._machine import PACKAGE

x = torch.ones(1, 4, 16)
attention.optimized_attention(x, x, x, 2)
listing = config_parser.extract_node_configuration(str(PACKAGE.parents[1]))
print("witness:", sum(flash_attn_rocm.kernel_calls().values()), listing.tool_comfy.publisher_id,
      listing.project.urls.repository, listing.project.supported_accelerators)
NODE_CLASS_MAPPINGS = {}
"""


@pytest.mark.parametrize("place", [".", "ComfyUI-flash-attn-rocm-0.1.0 (Zoë 测试)"])
def test_it_loads_and_serves_with_no_warning(tmp_path, place):
    command = real_server.command(tmp_path, "--use-flash-attention", "--quick-test-for-ci")
    installer.uninstall(nodes := tmp_path / "custom_nodes")
    archive = write_zip(tmp_path / "dist", VERSION, publisher="some-one", url="https://example.org/a")
    unpack(archive, nodes / place)
    (nodes / "witness.py").write_text(WITNESS)
    environment = real_server.environment(tmp_path / "nothing") | {"PYTHONUTF8": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8", check=False)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log
    assert log.count(f"flash_attn_rocm {VERSION} uses the CPU kernels") == 1, log
    assert "witness: 1 some-one https://example.org/a ['GPU :: AMD ROCm']" in log
    assert f"seconds: {nodes / (copies.INNER_FOLDER if place == '.' else place)}\n" in log
    for complaint in (f"FAILED): {nodes}", f"Skip {nodes}", "pyproject.toml", "Torch already imported"):
        assert complaint not in log
