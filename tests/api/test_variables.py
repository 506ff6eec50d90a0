"""Values as they arrive from cmd.exe, a web page or Explorer."""

import os
import re
from unittest import mock

import pytest
from support.typed import AS_TYPED

from flash_attn_rocm.__main__ import main
from flash_attn_rocm._cli import bench
from flash_attn_rocm._machine import variables
from flash_attn_rocm._selection import loop, self_check

NAME = "FLASH_ATTN_ROCM_EXAMPLE"


@pytest.mark.parametrize("form", AS_TYPED)
def test_a_value_is_read_however_it_was_typed(form, monkeypatch, tmp_path):
    monkeypatch.setenv(NAME, form.format("Shared"))
    assert variables.read(NAME) == "Shared"
    assert variables.read_keyword(NAME, ("auto", "shared"), "auto") == "shared"
    monkeypatch.setenv(NAME, form.format("OFF"))
    assert variables.read_switch(NAME, default=True) is False
    monkeypatch.setenv(NAME, form.format(""))
    assert variables.read_switch(NAME, default=True) is True
    assert variables.read_path(NAME) == ""
    folder = str(tmp_path / "O'Brien's Models")
    monkeypatch.setenv(NAME, form.format(folder))
    assert variables.read_path(NAME) == folder


def test_an_unknown_keyword_is_named_with_the_known_ones(monkeypatch):
    monkeypatch.setenv(NAME, '"Fast"')
    with pytest.raises(RuntimeError, match=re.escape(f'{NAME} is "Fast"; it must be one of auto, own, shared')):
        variables.read_keyword(NAME, ("auto", "own", "shared"), "auto")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ('"C:\\AI tools"\\ComfyUI', "C:\\AI tools\\ComfyUI"),
        ("\u202aC:\\AI\u202c\\ComfyUI", "C:\\AI\\ComfyUI"),
        ('"C:\\Users\\James\'"', "C:\\Users\\James'"),
        ('"D:\\\u0645\u06cc\u200c\u0631\u0648\u0645"', "D:\\\u0645\u06cc\u200c\u0631\u0648\u0645"),
        ('"~/models"', os.path.expanduser("~/models")),
    ],
)
def test_a_path_keeps_what_belongs_to_its_name(typed, meant):
    assert variables.path(typed) == meant


def test_a_folder_that_has_the_name_as_typed_wins(tmp_path):
    folder = tmp_path / "\u201cmodels\u201d\u200e"
    folder.mkdir()
    assert variables.path(str(folder)) == str(folder)


@pytest.mark.parametrize("form", AS_TYPED)
def test_the_packages_switches(form, monkeypatch):
    monkeypatch.setenv(self_check.VARIABLE, form.format("0"))
    monkeypatch.setenv(loop.VARIABLE, form.format("Shared"))
    assert (self_check._is_enabled(), loop._from_variable.__wrapped__()) == (False, -1)


@pytest.mark.parametrize("form", AS_TYPED)
def test_commands_options_and_numbers(form, monkeypatch):
    monkeypatch.setattr(bench, "_run", run := mock.Mock(return_value=0))
    words = ("Bench", "--Nearby", "--rounds", "3", "--max-gflop", "0.5")
    assert main([*map(form.format, words), "--Chart=A=b.svg", "\r"]) == 0
    meant = {"nearby": True, "rounds": 3, "max_gflop": 0.5, "chart": "A=b.svg", "patterns": []}
    assert {name: getattr(run.call_args.args[1], name) for name in meant} == meant
