"""Making ComfyUI's zip. test_install.py and test_wine.py run a real release's, and tests/comfyui unpacks it."""

import json
import os
import sys
import tarfile
import zipfile

import pytest
from support.node_zips import CPU_ONLY, write_wheel, write_zip

from build_tools import ROOT, BuildError, host, node_zip, registry, release
from build_tools.from_package import manifest

PLATFORMS = host.RELEASE_PLATFORMS


def read(path, name):
    with zipfile.ZipFile(path) as archive:
        (found,) = (entry for entry in archive.namelist() if entry.endswith(name))
        return archive.read(found)


@pytest.fixture
def run_release(tmp_path, monkeypatch):
    """The command, with the package under test in place of what it would compile. Returns the zip's pyproject.toml."""
    tomllib = pytest.importorskip("tomllib")

    def build(hook, source, output, archs, *options):
        if hook == "build_sdist":
            return sdist(output)
        return write_wheel(output, "1.2.3", options[0].partition("=")[2])

    def sdist(output):
        with tarfile.open(output / "source.tar.gz", "w:gz") as archive:
            archive.add(ROOT / "LICENSE", "source/LICENSE")
        return output / "source.tar.gz"

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["release", f"--output={tmp_path}", *options])
        release.main()
        with zipfile.ZipFile(tmp_path / "ComfyUI-flash-attn-rocm-1.2.3.zip") as archive:
            assert archive.read("pyproject.toml") == archive.read("flash-attn-rocm/pyproject.toml")
            return tomllib.loads(archive.read("pyproject.toml").decode())

    monkeypatch.setattr(release, "_call_backend", build)
    return run


def test_without_a_publisher_none_is_invented_and_the_command_says_so(run_release, capsys):
    project = run_release()
    assert project == {
        "project": {
            "name": "flash-attn-rocm",
            "version": "1.2.3",
            "description": "A test's",
            "requires-python": ">=3.10",
            "classifiers": [
                "Operating System :: POSIX :: Linux",
                "Operating System :: Microsoft :: Windows",
                "Environment :: GPU :: AMD ROCm",
            ],
            "license": {"text": "MIT"},
            "urls": {},
        },
        "tool": {"comfy": {"DisplayName": "Flash Attention ROCm"}},
    }
    assert "it lacks a PublisherId (--publisher) and a Repository (--url)." in capsys.readouterr().out


def test_pasted_inputs_arrive_as_text(run_release, capsys):
    address = "https://example.org/Zoë's/😀\\n]#$x"
    project = run_release("--publisher", ' "@Some-One2" ', "--url", f"\u202a\u201c{address}\u201d\r\n")
    assert project["tool"]["comfy"]["PublisherId"] == "some-one2"
    assert project["project"]["urls"] == {"Repository": address}
    assert "lacks" not in capsys.readouterr().out


def test_a_zip_for_one_platform_claims_only_that_one(run_release):
    classifiers = run_release(*["--platform=win_amd64"] * 2)["project"]["classifiers"]
    assert [line for line in classifiers if "System" in line] == ["Operating System :: Microsoft :: Windows"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        *((f"--publisher={typed}", "not a publisher's id") for typed in ("two words", "1st", "a\nb = 1", "zoë")),
        *((f"--url={typed}", "not a web address") for typed in ("example.org/a", "ftp://example.org", "https://")),
        *((f"--url=https://example.org/{typed}", "not a web address") for typed in ("a b", "a\n[b]", "a\x7f")),
        ("--url=https://name:secret@example.org/a", "a user name or a password"),
    ],
)
def test_a_bad_input_is_refused_before_anything_is_built(run_release, tmp_path, capsys, option, cause):
    with pytest.raises(SystemExit):
        run_release(option)
    message = capsys.readouterr().err
    assert cause in message
    assert "secret" not in message
    assert not list(tmp_path.iterdir())


def test_the_size_limit_holds_for_the_zip(run_release, monkeypatch):
    monkeypatch.setattr(release, "SIZE_LIMIT_BYTES", 4_000_000)
    build = node_zip.build

    def build_larger(wheels, source, *others):
        (source / "LICENSE").write_bytes(os.urandom(release.SIZE_LIMIT_BYTES))
        return build(wheels, source, *others)

    monkeypatch.setattr(node_zip, "build", build_larger)
    with pytest.raises(SystemExit, match=r"1\.2\.3\.zip has \d+ bytes; the limit is 4000000"):
        run_release()


def test_the_same_files_give_the_same_bytes(tmp_path, monkeypatch):
    first = write_zip(tmp_path / "first", "1.0.0").read_bytes()
    monkeypatch.setattr("time.time", lambda: 2e9)
    assert write_zip(tmp_path / "second", "1.0.0").read_bytes() == first


def test_windows_can_unpack_every_name_within_the_documented_length(tmp_path):
    objects = {item for target in manifest.AMD_TARGETS for item in manifest.code_objects(target)}
    kernels = {f"code_objects/gfx1201/{source}_{dtype}_d{size}.hsaco": b"" for source, dtype, size in objects}
    with zipfile.ZipFile(path := write_zip(tmp_path, "0.10.0", kernels)) as archive:
        names = archive.namelist()
    assert len({name.lower() for name in names}) == len(names)
    assert all(name.isascii() for name in names)
    assert max(len(f"/{path.stem}/{name}") for name in names) <= 140  # Explorer adds a folder with the zip's name.


def test_the_tuning_key_covers_both_modules(tmp_path):
    def key(*digests):
        records = (json.dumps(CPU_ONLY | {"digests": {"gfx1100": digest}}).encode() for digest in digests)
        wheels = [
            write_wheel(tmp_path, "1.0.0", platform, {"build_info.json": record})
            for platform, record in zip(PLATFORMS, records, strict=True)
        ]
        archive = node_zip.build(wheels, ROOT, tmp_path, registry.Listing())
        return json.loads(read(archive, "build_info.json"))["digests"]["gfx1100"]

    assert len({key("a", "b"), key("a", "c"), key("c", "b")}) == 3


def test_wheels_with_different_kernels_are_refused(tmp_path):
    wheels = [write_wheel(tmp_path, "1.0.0", name, {"code_objects/a.hsaco": name.encode()}) for name in PLATFORMS]
    with pytest.raises(BuildError, match=r"differ in flash_attn_rocm/code_objects/a\.hsaco"):
        node_zip.build(wheels, ROOT, tmp_path, registry.Listing())
