"""Whatever text or JSON we read, the outcome is a sound value or an error of our own that names the cause."""

import contextlib
import json
import os
import re
from unittest import mock

import effort
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from build_tools import ROOT, BuildError, gpu_listings, host, ninja_file, process, selection, targets
from flash_attn_rocm import flash_attn_func
from flash_attn_rocm._machine import build_info as _build_info
from flash_attn_rocm._machine import variables
from flash_attn_rocm._selection import self_check
from flash_attn_rocm.integrations.comfyui import installer

LONG_NUMBER = "9" * 5000  # int() refuses it.
DEEP_JSON = b"[" * 200_000  # So does json.loads, with a RecursionError.


def texts(*words):
    """Words that mean something to a parser, among separators, numbers and noise."""
    glue = st.sampled_from([*" \t\n\r,;:.#\"'\\-_", "\r\n", "0", "1", "64", "\u0663", "\u00b2", LONG_NUMBER])
    return st.lists(st.one_of(st.sampled_from(words), glue, st.text(max_size=4)), max_size=12).map("".join)


# ---- What tools print ----

LISTINGS = {
    "hipinfo.txt": gpu_listings.parse_hipinfo,
    "rocminfo.txt": gpu_listings.parse_rocminfo,
    "offload_arch.txt": gpu_listings.parse_target_lines,
    "kfd_node.txt": gpu_listings.parse_kfd_node,
}
_NOISE = texts("gfx1100", "gfx90a", "GFX", "Agent 1", "device# 0", "Name:", "gfx_target_version ", "simd_per_cu 0\n")


def assert_sound(gpus):
    for gpu in gpus:
        assert re.fullmatch(r"gfx[0-9a-f]{3,9}|sm_[0-9]{2,9}", gpu.target)
        assert gpu.target in str(gpu)


@pytest.mark.parametrize("sample", LISTINGS)
@effort.examples(60)
@given(
    edits=st.lists(st.tuples(st.integers(0, 999), _NOISE), max_size=6),
    encoding=st.sampled_from(["utf-8", "utf-16", "utf-16-be", "cp936"]),
    junk=st.binary(max_size=3),
)
@example(edits=[(index, f"{LONG_NUMBER} ") for index in range(200)], encoding="utf-8", junk=b"")
def test_a_damaged_listing(sample, edits, encoding, junk):
    """Each edit replaces one number, or goes before one target."""
    parts = re.split(r"(\b[0-9]+\b|(?=gfx[0-9]))", (ROOT / "tests/build/samples" / sample).read_text())
    for index, noise in edits:
        parts[2 * (index % (len(parts) // 2)) + 1] = noise
    assert_sound(LISTINGS[sample](process.decode("".join(parts).encode(encoding, "replace") + junk)))


@effort.examples(100)
@given(st.one_of(texts("11.0.0", "9.0.10", "8.6\n").map(lambda text: text.encode(errors="replace")), st.binary()))
@example(f"{LONG_NUMBER}.0.0".encode())
@example(f"{LONG_NUMBER}.0".encode())
def test_any_output(output):
    text = process.decode(output)
    for parse in (*LISTINGS.values(), gpu_listings.parse_nvidia_smi):
        assert_sound(parse(text))
    if target := gpu_listings.parse_override(text):
        assert_sound([gpu_listings.Gpu(target)])


# ---- Environment variables ----


def settings_of(*words):
    return texts(*words).filter(lambda text: "\0" not in text)


def environment(name, value):
    return mock.patch.dict(os.environ, {name: value})


@contextlib.contextmanager
def refusal_may_name(name, error):
    try:
        yield
    except error as refusal:
        if name not in str(refusal):
            raise


@pytest.mark.parametrize("name", [selection.OWN_VARIABLE, *selection.INHERITED_VARIABLES])
@effort.examples(60)
@given(value=settings_of("gfx1100", "GFX90A", "gfx900", ":xnack-", "sm_", "sm_90", "all", "cpu", "native"))
def test_a_list_of_targets(name, value):
    unset = dict.fromkeys((selection.OWN_VARIABLE, *selection.INHERITED_VARIABLES), "")
    with (
        mock.patch.dict(os.environ, unset | {name: value}),
        mock.patch.object(selection, "_native", return_value=["gfx1201"]),
        refusal_may_name(f"{selection.OWN_VARIABLE} is", BuildError),
    ):
        chosen = selection.select_targets()
        assert all(map(targets.family_of, chosen.targets))
        assert len(set(chosen.targets)) == len(chosen.targets)
        assert set(chosen.demanded) <= set(chosen.targets)


@effort.examples(60)
@given(settings_of("4", "+4", "4.0"))
@example(LONG_NUMBER)
def test_the_number_of_jobs(value):
    with environment("MAX_JOBS", value), refusal_may_name("MAX_JOBS", BuildError):
        assert 1 <= ninja_file.job_count() < 2**31


@effort.examples(60)
@given(settings_of("ccache", "gcc"))
@example('"gcc')
def test_the_compiler_command(value):
    """Nothing is run."""
    with environment("CC", value), mock.patch.object(host.toolchain, "version_of", return_value="1.0"):
        rejected = []
        with mock.patch.object(host.toolchain, "find_llvms", return_value=iter(())):
            names = [compiler.name for compiler in host._native_linux_compilers(rejected)]
    assert all(names)
    assert all(line.startswith("CC") for line in rejected)


@effort.examples(60)
@given(settings_of("0", "On", "OFF", "no"))
def test_the_switch_of_the_check_on_first_use(value):
    with environment(self_check.VARIABLE, value), refusal_may_name(self_check.VARIABLE, RuntimeError):
        assert self_check._is_enabled() == (variables.word(value) not in ("0", "off", "false", "no"))


@effort.examples(60)
@given(settings_of("avx2", "AVX512", "portable", "%s%n", "\u00e9" * 49, "\udce9"))
@example("a" + "\u00e9" * 60)  # The message cuts it within a character.
@example("\udce9")  # A byte of a legacy code page.
def test_the_instruction_set(value):
    name, x = "FLASH_ATTN_ROCM_CPU_ISA", torch.ones(1, 1, 1, 1)
    with environment(name, value), refusal_may_name(f"{name} is", RuntimeError):
        assert flash_attn_func(x, x, x).item() == 1
        assert variables.word(value) in ("", "avx512", "avx2", "portable")


# ---- JSON ----


def documents(*keys):
    """Files that have the right keys with any values, perhaps cut short or in another encoding, and any others."""
    words = st.sampled_from([*keys, "gfx1100", "file:///a%00b", "file://[", "file://host/x", "a.py", "../a", "\ud800"])
    values = st.recursive(
        st.one_of(words, st.none(), st.booleans(), st.floats(), st.integers(), st.text(max_size=5)),
        lambda inner: st.one_of(st.lists(inner, max_size=3), st.dictionaries(words, inner, max_size=3)),
        max_leaves=5,
    )
    whole = st.builds(
        str.encode,
        st.one_of(st.fixed_dictionaries({}, optional=dict.fromkeys(keys, values)), values).map(json.dumps),
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    )
    return st.one_of(whole, st.builds(lambda data, end: data[:end], whole, st.integers(0, 40)), st.binary())


@effort.examples(100)
@given(documents("targets", "reasons"), documents("url", "vcs_info"))
@example(DEEP_JSON, DEEP_JSON)
@example(b"{}", b'{"url": "file://host/a%00b"}')
def test_the_records_of_an_installation(tmp_path, build_info, origin):
    """They feed error messages, so reading them must not raise another error."""
    package, metadata = tmp_path / "flash_attn_rocm", tmp_path / "flash_attn_rocm-0.dist-info"
    for path, contents in ((package / "build_info.json", build_info), (metadata / "direct_url.json", origin)):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(contents)
    with mock.patch.multiple(_build_info, PACKAGE=package, _info=_build_info._info.__wrapped__):
        assert all(isinstance(name, str) for name in _build_info.built_targets())
        assert re.search("built for the CPU|missing or damaged", _build_info.describe())
        assert "gfx1201" in _build_info.rebuild_command("gfx1201")


@effort.examples(100)
@given(documents(installer._RECORD_KEY))
@example(DEEP_JSON)
@example(json.dumps({installer._RECORD_KEY: {"a.py": []}}).encode())
def test_the_record_of_a_node_pack(tmp_path, record):
    (tmp_path / installer.RECORD).write_bytes(record)
    (tmp_path / "a.py").write_text("The user's.")
    with refusal_may_name(installer.RECORD, installer.RefusalError):
        assert installer._our_files(tmp_path, {}) == {}
