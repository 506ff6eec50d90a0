"""The examples in README.md and docs/ run as they are printed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.ci import IN_CI
from support.common import c_compiler, kernels_run
from support.routes import library

import flash_attn_rocm
from build_tools import ROOT

PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))


def blocks(page, language):
    """Return each block of code with the number of lines above it."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [(block[1], text.count("\n", 0, block.start(1))) for block in found]


def tiny_autoencoder():
    return library("diffusers").AutoencoderKL(block_out_channels=(32,))


@pytest.mark.parametrize(
    ("page", "code", "line"),
    [
        pytest.param(page, code, line, id=f"{page.name}:{line}")
        for page in PAGES
        for code, line in blocks(page, "python")
    ],
)
def test_python(page, code, line):
    """An example may go on from the package's import and the reader's `pipeline`, and may end before its model runs."""
    names = {"flash_attn_rocm": flash_attn_rocm}
    if "pipeline" in code:
        names["pipeline"] = tiny_autoencoder()
    if "transformers" in code:
        library("transformers")
    if "varlen_attn(" in code:
        pytest.importorskip("torch.nn.attention.varlen", reason="this torch has no varlen_attn")
    with kernels_run() as ran:
        try:
            exec(compile("\n" * line + code, page, "exec"), names)
        except OSError as error:
            if IN_CI or "from_pretrained" not in code:
                raise
            pytest.skip(f"its model cannot be downloaded: {error}")
        with torch.no_grad():
            if "pipeline" in names:
                names["pipeline"].decode(torch.ones(1, 4, 2, 2))
            if "model" in names:
                names["model"](torch.tensor([[1, 2]]))
    assert ran


@pytest.mark.skipif(sys.platform != "linux", reason="the page's commands are for Linux")
def test_c(tmp_path):
    page = ROOT / "docs" / "c_api.md"
    ((source, _),), ((commands, _),) = blocks(page, "c"), blocks(page, "sh")
    (tmp_path / "example.c").write_text(source)
    (tmp_path / "csrc").symlink_to(ROOT / "csrc")
    strict_compiler = [*c_compiler(), "-std=c11", "-Wall", "-Wextra", "-Werror"]
    tools = (
        f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; cc() {{ command {shlex.join(strict_compiler)} "$@"; }}'
    )
    environment = os.environ | {"PYTHONPATH": str(Path(flash_attn_rocm.__file__).parents[1])}
    output = subprocess.check_output(["sh", "-ec", f"{tools}\n{commands}"], cwd=tmp_path, env=environment, text=True)
    assert output == "1 2, 2 4\n"
    assert f"prints `{output.strip()}`" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
