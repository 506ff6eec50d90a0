"""What each part of the source may know of the others, and of torch."""

import ast
import re
import subprocess
import sys

import pytest

from build_tools import ROOT
from flash_attn_rocm._torch import private

PACKAGE = ROOT / "flash_attn_rocm"
# Each may import only those before it.
LAYERS = ("_machine", "_torch", "_native", "_selection", "_passes", "_functions", "integrations", "_cli")


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_no_layer_imports_a_later_one(layer):
    files = list((PACKAGE / layer).rglob("*.py"))
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_bytes()))]
    imported = {part for node in nodes if isinstance(node, ast.ImportFrom) for part in node.module.split(".")[1:2]}
    assert len(files) > 2
    assert not imported & set(LAYERS[LAYERS.index(layer) + 1 :])


def test_a_call_imports_none_of_the_commands():
    program = (
        "import sys, torch, flash_attn_rocm as far; x = torch.ones(1, 2, 3, 8, requires_grad=True)\n"
        "(far.flash_attn_func(x, x, x) + far.scaled_dot_product_attention(x, x, x)).sum().backward()\n"
        "print(sorted(name for name in sys.modules if re.match(r'flash_attn_rocm\\._(cli|reference|passes$)', name)))"
    )
    assert run(f"import re\n{program}") == "['flash_attn_rocm._passes']"


def test_shared_code_does_not_name_hopper():
    files = [path for top in ("kernels", "csrc") for path in (ROOT / top).rglob("*.[hc]*") if path.is_file()]
    naming = {path.parent.name for path in files if "hopper" in path.read_text(encoding="utf-8").lower()}
    assert naming == {"hopper", "include"}  # The public header explains FAR_SHARED_LOOP.


def test_torchs_private_names_stay_in_their_folder():
    pattern = re.compile(r"\btorch(\.[a-z]\w*)*\._(?!_)|^from torch\S* import _", re.MULTILINE)
    files = [
        path for path in PACKAGE.rglob("*.py") if pattern.search(re.sub(r'"torch\._"', "", path.read_text("utf-8")))
    ]
    assert {path.parent.name for path in files} == {"_torch"}


def test_this_torch_has_them_all():
    gpu_only = [name for name in private.missing if "_cuda_" in name]
    assert private.missing == gpu_only


def test_a_torch_without_any_of_them_gives_the_same_results():
    program = """
import pkgutil, torch
if hides:
    pkgutil.resolve_name = lambda name: getattr(object(), name)
import flash_attn_rocm as far
from flash_attn_rocm._torch import private
assert (len(private.missing) > 25) == hides
torch.manual_seed(0)
q, k, v = (torch.randn(2, 9, 2, 8, requires_grad=True) for _ in range(3))
with torch.device("cpu"):
    outs = [far.flash_attn_func(q, k, v, 0.25, causal=True)]
outs += [far.scaled_dot_product_attention(q, k, v, is_causal=True)]
with far.patch_sdpa(), torch.autocast("cpu"):
    outs += [torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.rand(2, 2) < 0.7).float()]
gradients = torch.autograd.grad(sum(out.square().sum() for out in outs), (q, k, v))
with torch.no_grad():
    outs += [far.flash_attn_with_kvcache(q[:, :1], k.clone(), v.clone(), k[:, :1], v[:, :1], cache_seqlens=4)]
assert not far.fallback_calls()
print([x.tolist() for x in (*outs, *gradients)])
"""
    assert run(f"hides = True{program}") == run(f"hides = False{program}")
