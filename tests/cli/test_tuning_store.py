"""The tuning file. Every release must go on reading the sample, whose figures are made up."""

import concurrent.futures
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from build_tools import ROOT, package
from flash_attn_rocm._cli.tune import report
from flash_attn_rocm._selection import store
from flash_attn_rocm._selection.store import Choice

SAMPLE = (Path(__file__).parent / "samples" / "tuning_version_1.json").read_text(encoding="ascii")
KEY = store.Key("Sample Radeon", "gfx1100", 48, "0.1.0+0123456789abcdef")
CLASSES = {
    "long fp16 d128": Choice(1, 1.25, "ours", 2.0, "2.9.0+rocm7.0"),
    "cross bf16 d64": Choice(0, 1.0, "flash", 0.5, "2.9.0+rocm7.0"),
    "vae fp32 d512": Choice(0, 1.0, None, None, "2.9.0+rocm7.0"),
}
UNUSABLE = {
    "empty": ("", "damaged"),
    "cut-short": (SAMPLE[:200], "damaged"),
    "deep": ("[" * 100_000, "damaged"),
    "foreign": ('{"version": 1}', "not a tuning file"),
    "newer": (SAMPLE.replace('"version": 1', '"version": 2'), "newer release"),
    "another-card": (SAMPLE.replace("48", "42"), "another device or build"),
    "another-build": (SAMPLE.replace("0123", "3210"), "another device or build"),
    "no-such-tiling": (SAMPLE.replace('"tiling": 1', '"tiling": 3'), '"long fp16 d128" is damaged'),
    "nan": (SAMPLE.replace("1.25", "NaN"), '"long fp16 d128" is damaged'),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path))
    return store.path_for(KEY)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_version_1_is_found_and_read(path, encoding, line_end):
    assert path.name == "tuning-gfx1100-a6e9a228b2361619.json"
    path.write_bytes(SAMPLE.replace("\n", line_end).encode(encoding))
    assert store.read(path, KEY) == ("2026-12-25", CLASSES)


def test_version_1_is_written(path):
    store.save(path, KEY, CLASSES)
    assert json.loads(path.read_bytes()) | {"date": "2026-12-25"} == json.loads(SAMPLE)


def test_saving_keeps_other_classes_devices_and_builds(path):
    keys = [KEY._replace(**{field: 2 * value}) for field, value in KEY._asdict().items()]
    for key in (KEY, *keys):
        store.save(store.path_for(key), key, CLASSES)
    store.save(path, KEY, {"long fp16 d128": Choice(2)})
    assert store.read(path, KEY).classes == CLASSES | {"long fp16 d128": Choice(2)}
    store.forget(path, KEY)
    assert store.read(path, KEY) is None
    assert [store.read(store.path_for(key), key).classes for key in keys] == [CLASSES] * len(keys)


@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_file_is_refused_and_never_destroyed(path, case):
    contents, reason = UNUSABLE[case]
    for act in (store.make_room, store.forget, lambda *file: store.save(*file, CLASSES)):
        path.write_text(contents, encoding="ascii")
        with pytest.raises(store.UnusableFileError, match=reason):
            store.read(path, KEY)
        act(path, KEY)
    assert store.read(path, KEY).classes == CLASSES
    assert [file.read_text(encoding="ascii") for file in path.parent.iterdir() if file != path] == [contents] * 3


def test_a_folder_in_the_files_place(path):
    path.mkdir()
    with pytest.raises(store.UnusableFileError, match="cannot be read"):
        store.read(path, KEY)
    assert store.make_room(path, KEY).is_dir()


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()], ids=repr)
def test_a_failed_write_changes_nothing(path, monkeypatch, failure):
    path.write_text(SAMPLE, encoding="ascii")
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=failure))
    with pytest.raises(type(failure)):
        store.save(path, KEY, {"long fp16 d128": Choice(2)})
    assert [file.read_text(encoding="ascii") for file in path.parent.iterdir()] == [SAMPLE]


def test_a_write_waits_for_a_reader_on_windows(path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def refuse_at_first(*paths):
        if refusals:
            raise refusals.pop()
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", refuse_at_first)
    store.save(path, KEY, CLASSES)
    assert store.read(path, KEY).classes == CLASSES


@pytest.mark.skipif(sys.platform == "win32", reason="there a file cannot be opened while it is being replaced")
def test_writers_at_once_leave_a_whole_file(path):
    def save_and_read(tiling):
        store.save(path, KEY, dict.fromkeys(CLASSES, Choice(tiling % store.TILINGS)))
        return set(store.read(path, KEY).classes)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(save_and_read, range(24))) == [set(CLASSES)] * 24
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, "home/.local/state/flash_attn_rocm"),
        ("linux", {"XDG_STATE_HOME": "{}/state", store.VARIABLE: "On"}, "state/flash_attn_rocm"),
        ("linux", {"XDG_STATE_HOME": "relative"}, "home/.local/state/flash_attn_rocm"),
        ("win32", {"LOCALAPPDATA": "{}/local", "XDG_STATE_HOME": "{}/state"}, "local/flash_attn_rocm"),
        ("win32", {}, "home/AppData/Local/flash_attn_rocm"),
        ("win32", {store.VARIABLE: '"{}/My Files" '}, "My Files"),
        ("linux", {store.VARIABLE: "~/tuned"}, "home/tuned"),
        ("win32", {store.VARIABLE: "\u202a{}/My Files"}, "My Files"),
        ("linux", {"XDG_STATE_HOME": "'{}/state'", store.VARIABLE: '"1"'}, "state/flash_attn_rocm"),
        *(("linux", {store.VARIABLE: word}, None) for word in ("0", " OFF", "False", "'off'", '\u200e"No"')),
    ],
)
def test_the_folder(tmp_path, platform, variables, expected):
    variables = variables | {"HOME": "{}/home", "USERPROFILE": "{}/home"}
    environment = {name: value.format(tmp_path) for name, value in variables.items()}
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch.object(sys, "platform", platform):
        found = store.folder()
    assert found == (expected and tmp_path / expected)


def test_the_number_of_tilings_is_the_headers():
    header = (ROOT / "csrc/include/flash_attn_rocm.h").read_text(encoding="utf-8")
    assert re.findall(r"FAR_TILINGS = (\d+)", header) == [str(store.TILINGS)]


def test_a_builds_digest_follows_its_own_kernels_and_the_planner():
    images = dict.fromkeys(("gfx1100/a.hsaco", "gfx1201/a.hsaco"), b"old")
    old = package.digest_for("gfx1100", b"module", images)
    assert package.digest_for("gfx1100", b"new module", images) != old
    assert [package.digest_for("gfx1100", b"module", images | {name: b"new"}) != old for name in images] == [
        True,
        False,
    ]


# ---- Fuzzing ----

seeded = settings(max_examples=150, derandomize=True, database=None, deadline=None)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from([10**400, "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def assert_refused_or_usable(contents):
    try:
        record = store.parse(contents, KEY)
    except store.UnusableFileError as error:
        shown = str(error)
    else:
        assert all(type(x.tiling) is int and x.tiling in range(store.TILINGS) for x in record.classes.values())
        shown = report.results(record)
    assert shown.isascii()


@seeded
@given(st.integers(0, len(SAMPLE)), st.integers(0, 4), st.binary(max_size=4))
def test_any_bytes_are_refused_or_usable(start, removed, added):
    assert_refused_or_usable(SAMPLE[:start].encode() + added + SAMPLE[start + removed :].encode())


@seeded
@given(json_values)
def test_any_value_in_any_place_is_refused_or_usable(value):
    top = json.loads(SAMPLE)
    for parent in (top, top["classes"], top["classes"]["long fp16 d128"]):
        for name in parent:
            with mock.patch.dict(parent, {name: value}):
                assert_refused_or_usable(json.dumps(top).encode())
