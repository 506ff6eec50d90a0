"""The distributions in compat/, really installed, under the real libraries that look for them."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.ci import IN_CI

import flash_attn_rocm

HERE = Path(__file__).parent


def needs(library):
    is_missing = importlib.util.find_spec(library) is None and not IN_CI
    return pytest.mark.skipif(is_missing, reason=f"{library} is not installed")


def installed(folder, distribution):
    source = shutil.copytree(HERE.parents[1] / "compat", folder / "compat").parent / distribution
    install = ["uv", "pip", "install", "--offline", "--no-cache", "--no-build-isolation", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", *install, "--target", folder / "site", source], check=True)
    return folder / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("compat"), "compat")


@pytest.fixture(scope="module")
def sage_site(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("sage"), "compat/sageattention")


def run(site, *commands):
    """Run Python once for each list of arguments, all at the same time."""
    path = os.pathsep.join(map(str, (site, Path(flash_attn_rocm.__file__).parents[1])))
    variables = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        processes = [subprocess.Popen([sys.executable, *each], env=os.environ | variables) for each in commands]
        for process in processes:
            stack.callback(process.kill)
        assert [process.wait(600) for process in processes] == [0] * len(commands)


def test_the_names_are_ours(site):
    script = """if True:
        import importlib, os, sys, flash_attn_rocm
        assert "flash_attn" not in sys.modules  # The main package never takes that name.
        os.environ.pop("XFORMERS_IGNORE_FLASH_VERSION_CHECK", None)
        import flash_attn, flash_attn_2_cuda
        assert os.environ["XFORMERS_IGNORE_FLASH_VERSION_CHECK"] == "1"
        assert flash_attn.flash_attn_interface.flash_attn_gpu is flash_attn_2_cuda
        assert flash_attn.flash_attn_with_kvcache is flash_attn.flash_attn_interface.flash_attn_with_kvcache
        for module in ("flash_attn_interface", "bert_padding", "layers.rotary"):
            alias, ours = (importlib.import_module(f"{top}.{module}") for top in ("flash_attn", "flash_attn_rocm"))
            assert all(getattr(alias, name) is getattr(ours, name) for name in ours.__all__)
    """
    run(site, ["-c", script])


def test_programs_find_what_they_import(site):
    run(site, [HERE / "importer.py"])


def test_the_alias_alone_says_what_is_missing(site):
    result = subprocess.run(
        [sys.executable, "-SE", "-c", "import flash_attn"], cwd=site, capture_output=True, text=True, check=False
    )
    assert "ModuleNotFoundError: this flash_attn is only another name for flash_attn_rocm" in result.stderr


@needs("transformers")
@pytest.mark.slow
def test_transformers(site):
    run(site, [HERE / "with_transformers.py"])


@pytest.mark.parametrize("script", ["with_two_ranks.py", pytest.param("with_diffusers.py", marks=needs("diffusers"))])
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.slow
def test_on_two_ranks(site, tmp_path, script):
    run(site, *([HERE / script, rank, tmp_path / "store"] for rank in "01"))


def test_each_distribution_brings_only_its_own_names(site, sage_site):
    def modules(folder):
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}

    assert modules(site) == {"flash_attn/__init__.py", "flash_attn_2_cuda.py"}
    assert modules(sage_site) == {"sageattention/__init__.py"}


def test_programs_find_sageattention(sage_site):
    script = """if True:
        import importlib.metadata, importlib.util, sys, flash_attn_rocm
        assert "sageattention" not in sys.modules
        from sageattention.core import SM89_ENABLED, get_cuda_arch_versions, sageattn_qk_int8_pv_fp8_cuda
        import sageattention, sageattention.core, torch
        from flash_attn_rocm._compat.sageattention import core
        assert sageattention.core is core and sageattn_qk_int8_pv_fp8_cuda is core.sageattn_qk_int8_pv_fp8_cuda
        assert all(getattr(sageattention, name) is getattr(core, name) for name in core.__all__)
        assert importlib.util.find_spec("sageattention")
        assert importlib.metadata.version("sageattention") == sageattention.__version__ == "2.2.0"
        assert len(get_cuda_arch_versions()) == torch.cuda.device_count()
        # Nodes probe for these, and then count on NVIDIA's kernels.
        assert not SM89_ENABLED and importlib.util.find_spec("sageattention.sm89_compile") is None
        assert not hasattr(sageattention, "sageattn_blackwell")
    """
    run(sage_site, ["-c", script])


@pytest.mark.parametrize(
    ("package", "cause"), [(None, "No module named 'flash_attn_rocm'"), ("raise OSError('no DLL')", "no DLL")]
)
def test_sageattention_without_a_sound_package_is_an_import_error(sage_site, tmp_path, package, cause):
    if package:
        (tmp_path / "flash_attn_rocm.py").write_text(package)
    command = [sys.executable, "-SE", "-c", f"import sys; sys.path.append({str(sage_site)!r}); import sageattention"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: this sageattention is only another name for flash_attn_rocm")
    assert cause in last_line


@needs("diffusers")
@pytest.mark.slow
def test_diffusers_sage_back_ends(sage_site):
    script = """if True:
        import torch
        from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn as attend
        from flash_attn_rocm import kernel_calls
        backends = [x for x in AttentionBackendName if "sage" in x.value and "hub" not in x.value]
        q, k, v = torch.randn(3, 2, 30, 2, 16)
        for backend in backends:
            for options in ({"scale": 0.4}, {"is_causal": True}):
                torch.testing.assert_close(attend(q, k, v, backend=backend, **options), attend(q, k, v, **options))
        assert sum(kernel_calls().values()) >= 2 * len(backends) >= 12
    """
    run(sage_site, ["-c", script])
