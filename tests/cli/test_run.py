"""The `run` command, as users type it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
import torch
from support.common import linux_only

from build_tools import ROOT

PROGRAM = Path(__file__).with_name("attending_program.py")
RUN = ("-m", "flash_attn_rocm", "run")
ARGUMENTS = ["--help", "--version", "--", "-m", "--=x", "two words", '"it\'s" $HOME; `x`', "", "é\\"]
NOTHING = "flash_attn_rocm: nothing was patched"


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """The current folder. Programs find this checkout from it, and must leave no file of ours behind."""
    temporary = tmp_path_factory.mktemp("t")  # Short, for the name of a fork server's socket.
    (current := tmp_path / "Zoë (a&b)").mkdir()
    monkeypatch.chdir(current)
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    yield current
    assert not list(temporary.glob("flash_attn_rocm*"))


def python(*words, executable=sys.executable, **options):
    return subprocess.run([executable, *words], capture_output=True, text=True, timeout=300, check=False, **options)


def assert_counts(done, calls):
    line = rf"flash_attn_rocm: {calls} attention calls? ran on the CPU \(\w+: {calls}\); "
    line += rf"{calls} went to PyTorch \(dtype: {calls}\)"
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(line, done.stderr.splitlines()[-1]), done.stderr


def new_python(place, *paths):
    """A virtual environment that finds only these folders."""
    venv.create(place, symlinks=sys.platform != "win32")
    site = Path(sysconfig.get_path("purelib", vars={"base": place}))
    (site / "paths.pth").write_text("".join(f"{path}\n" for path in paths), encoding="utf-8")
    return Path(sysconfig.get_path("scripts", vars={"base": place}), Path(sys.executable).name), site


TORCH_FOLDER = Path(torch.__file__).parents[1]

# ---- As under plain Python ----


@pytest.mark.parametrize("options", [(), ("-u", "-X", "utf8", "-Wignore::ResourceWarning", "-sO")])
@pytest.mark.parametrize("program", [("sub/show.py",), ("-m", "sub.show"), ("sub",), ("sub/show",)], ids=" ".join)
def test_the_program_sees_what_it_would_without_run(folder, options, program):
    (folder / "sub").mkdir()
    source = "import sys; print(ascii([__name__, __file__, sys.argv, sys.path, sys.flags, sys.warnoptions, input()]))\n"
    source += "print(sys.stdout.write_through, 'torch' in sys.modules); sys.exit(7)"
    for name in ("show.py", "__main__.py", "show"):
        (folder / "sub" / name).write_text(source)
    plain, ours = (python(*options, *way, *program, *ARGUMENTS, input="typed\n") for way in ((), RUN))
    assert plain.returncode == 7
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert ours.stderr.startswith(NOTHING)


@pytest.mark.parametrize("start", [("-Om", "flash_attn_rocm"), ("-Omflash_attn_rocm",), ("-O", "-mflash_attn_rocm")])
def test_joined_options(folder, start):
    assert python(*start, "run", "--", "-c", "print(__debug__)").stdout == "False\n"


def test_a_pasted_path_and_the_command_python(folder):
    (folder / "a b.py").write_text("import sys; print(sys.prefix)")
    assert python(*RUN, '\u202a"a b.py" ').stdout == python(*RUN, "python", "a b.py").stdout == f"{sys.prefix}\n"


def test_a_pasted_command_and_module(folder):
    (folder / "Show.py").write_text("import sys; print(ascii(sys.argv[1:]))")
    assert python(*RUN[:2], "Run", "-m", '"Show"\r', "--A\r", "\r").stdout == "['--A\\r', '\\r']\n"


def test_the_users_sitecustomize_runs(folder, monkeypatch):
    (folder / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join((str(folder), str(ROOT))))
    done = python(*RUN, "-c", "import sitecustomize; print(sitecustomize.__file__)")
    assert done.stdout.splitlines() == ["mine", "mine", str(folder / "sitecustomize.py")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "name a program"),
        (("-m",), "name a program"),
        (("trian.py",), "there is no file .*trian.py"),
        (("no_such_command", "launch"), "neither a file here nor a command.* run -m no_such_command"),
        ((".",), "a folder without a __main__.py"),
    ],
)
def test_a_missing_program(folder, words, message):
    done = python(*RUN, *words)
    assert done.returncode == 2
    assert re.search(message, done.stderr.splitlines()[-1])


def test_help(folder):
    assert "-m MODULE" in python(*RUN, "--help").stdout
    assert re.search(r"^ +run +run a program", python(*RUN[:2], "--help").stdout, re.MULTILINE)


# ---- The patch and the count ----


@pytest.mark.parametrize("method", ["spawn", *(pytest.param(x, marks=linux_only) for x in ("fork", "forkserver"))])
def test_workers_are_patched_and_counted_though_killed(folder, method):
    assert_counts(python(*RUN, PROGRAM, method), 6)


@linux_only
def test_torchrun(folder, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # That store would listen on every interface.
    options = ("--nproc-per-node=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={folder.parent / 'rendezvous'}")
    script = shutil.which("torchrun", path=sysconfig.get_path("scripts"))
    done = python(
        *RUN,
        "torchrun" if script else "-mtorch.distributed.run",
        *options,
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
        PROGRAM,
    )
    assert_counts(done, 2)


def test_a_program_that_imports_our_package_first(folder):
    program = f"import flash_attn_rocm, runpy; runpy.run_path({str(PROGRAM)!r})['attend']()\n"
    program += "print(sum(flash_attn_rocm.kernel_calls().values()), flash_attn_rocm.fallback_calls())"
    done = python(*RUN, "-c", program)
    assert_counts(done, 1)
    assert done.stdout == "1 {'dtype': 1}\n"


def test_importing_torch_activates_the_registry_and_leaves_the_gpu_alone(folder):
    program = "import torch; print(getattr(torch.nn.attention, 'current_flash_attention_impl', lambda: 'rocm_fa')(), "
    program += "torch.cuda.is_initialized(), type(torch.__loader__).__name__)"
    done = python(*RUN, "-c", program)
    assert done.stdout == "rocm_fa False SourceFileLoader\n"
    assert re.fullmatch('flash_attn_rocm: no attention call ran on our kernels.*choose "sdpa"\n', done.stderr)


def test_the_copy_that_was_started_is_the_one_that_patches(folder, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    (folder / "flash_attn_rocm.py").write_text("raise SystemExit('another copy')")
    assert_counts(python(*RUN, shutil.copy(PROGRAM, folder), cwd=ROOT), 1)


def test_a_python_that_ignores_pythonpath(folder):
    executable, site = new_python(folder.parent / "portable", ROOT, TORCH_FOLDER)
    assert_counts(python("-I", *RUN, PROGRAM, "spawn", executable=executable), 6)
    assert [file.name for file in site.iterdir()] == ["paths.pth"]
    assert "leave out -S" in python("-S", *RUN, PROGRAM).stderr


def test_other_pythons_go_on_without_torch_or_our_package(folder, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    bare, _ = new_python(folder.parent / "bare")
    done = python(*RUN, bare, "-c", "import importlib.util as u; print(u.find_spec('torch'))", cwd=ROOT)
    assert (done.stdout, len(done.stderr.splitlines())) == ("None\n", 1)

    other, site = new_python(folder.parent / "other", TORCH_FOLDER)
    (site / "flash_attn_rocm.py").write_text("raise ImportError('not installed')")  # It may lie beside torch.
    done = python(*RUN, other, PROGRAM, cwd=ROOT)
    assert done.returncode == 0
    assert done.stderr.startswith(f"flash_attn_rocm: {other} runs without the patch: not installed\n{NOTHING}")


@pytest.mark.parametrize("first", ["torch", "flash_attn_rocm"])
def test_a_broken_install_stops_the_program(folder, first):
    left_out = shutil.ignore_patterns("code_objects", "__pycache__", "*.so", "*.pyd")
    shutil.copytree(ROOT / "flash_attn_rocm", folder / "flash_attn_rocm", ignore=left_out)
    executable, _ = new_python(folder.parent / "broken", TORCH_FOLDER)
    done = python(*RUN, "-c", f"try: import {first}\nexcept Exception: pass\nprint('on')", executable=executable)
    assert (done.returncode, done.stdout) == (1, "")
    assert "the patch cannot be applied: flash_attn_rocm cannot load its extension" in done.stderr


# ---- Signals ----

WAITS = """
import os, signal, sys, time
got = []
for name in sys.argv[1:]:
    signal.signal(getattr(signal, name), lambda number, _: got.append(number))
print(os.getpid(), flush=True)
for _ in range(1200):
    if not got:
        time.sleep(0.05)
time.sleep(0.5)
sys.exit(40 + len(got))
"""


def start_waiting(*handled, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, *RUN, "-c", WAITS, *handled], **streams, **options)
    process.stdout.readline()
    return process


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
@pytest.mark.parametrize("is_handled", [True, False])
def test_a_signal_reaches_the_program_once_and_its_end_is_ours(folder, name, is_handled):
    number = getattr(signal, name)
    with start_waiting(*[name] * is_handled, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        process.send_signal(number)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == (41 if is_handled else -number)
    assert errors.splitlines()[-1].startswith(NOTHING)


@linux_only
def test_ctrl_c_reaches_the_program_once(folder):
    keyboard, terminal = os.openpty()
    name = os.ttyname(terminal)
    with start_waiting("SIGINT", start_new_session=True, preexec_fn=lambda: os.open(name, os.O_RDWR)) as process:
        process.send_signal(signal.SIGSTOP)  # Otherwise a second signal might merge with the first.
        os.write(keyboard, b"\x03")
        time.sleep(0.2)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == 41
    os.close(keyboard)
    os.close(terminal)


@linux_only
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV"])
def test_a_crash_keeps_its_count(folder, name):
    program = (
        f"import os, runpy, signal; runpy.run_path({str(PROGRAM)!r})['attend'](); os.kill(os.getpid(), signal.{name})"
    )
    done = python(*RUN, "-c", program)
    assert done.returncode == -getattr(signal, name)
    assert "1 attention call ran" in done.stderr


def test_killing_run_kills_the_program(folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder))  # Nothing is left to remove the table.
    with start_waiting() as process:
        process.kill()
        assert process.communicate(timeout=30) == ("", "")  # The pipes end with the program.


@linux_only
def test_ignored_signals_and_open_files_are_inherited(folder):
    reading, writing = os.pipe()
    program = f"import os, signal; os.write({writing}, signal.getsignal(signal.SIGHUP).name.encode())"
    python(*RUN, "-c", program, pass_fds=[writing], preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read() == "SIG_IGN"
