"""The distribution in compat/, really installed, under the real libraries that look for flash_attn."""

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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compat")
    source = shutil.copytree(HERE.parents[1] / "compat", folder / "source")
    install = ["uv", "pip", "install", "--offline", "--no-cache", "--no-build-isolation", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", *install, "--target", folder / "site", source], check=True)
    return folder / "site"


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
