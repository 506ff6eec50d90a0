"""The `run` command under Wine, in the portable Python, which ignores PYTHONPATH, and in an ordinary one."""

import json

import pytest
from fakes import linux_only, release_for_the_cpu

from build_tools import ROOT

pytestmark = [pytest.mark.wine, pytest.mark.install, linux_only]

RUN = ("-m", "flash_attn_rocm", "run")
# Runs `run` with the words that it is given, and reports from the Windows side, where a status has 32 bits.
CALLER = f"""
import json, subprocess, sys
done = subprocess.run([sys.executable, *{RUN}, *json.loads(sys.argv[1])], input=b"typed", capture_output=True)
print(json.dumps([done.returncode, done.stdout.decode("latin-1").strip(), done.stderr.decode("latin-1").strip()]))
"""


@pytest.fixture(scope="module")
def machine(windows):
    release = release_for_the_cpu(windows.home / "source", "--platform=win_amd64")
    windows.run(windows.python, "-m", "pip", "install", *release.glob("*.whl"))
    return windows


def pth_files(machine):
    return list(machine.site.glob("flash_attn_rocm*.pth"))


def call(machine, *words):
    return json.loads(machine.run(machine.python, "-c", CALLER, json.dumps(words)))


@pytest.mark.parametrize("is_portable", [True, False])
def test_workers_are_patched_and_counted(machine, is_portable, request):
    if not is_portable:
        (file,) = machine.python.parent.glob("*._pth")
        hidden = file.rename(file.with_suffix(".hidden"))
        request.addfinalizer(lambda: hidden.rename(file))
    ignores = machine.run(machine.python, "-c", "import sys; print(sys.flags.ignore_environment)")
    assert int(ignores) == is_portable
    status, _, errors = call(machine, machine.path(ROOT / "tests/cli/attending_program.py"), "spawn")
    assert status == 0, errors
    assert "flash_attn_rocm: 6 attention calls ran on the CPU" in errors
    assert errors.endswith("6 went to PyTorch (dtype: 6)")
    assert not pth_files(machine)


@pytest.mark.parametrize("status", [3, 0xC0000005])
def test_arguments_input_and_status(machine, status):
    arguments = ["--help", "two words", 'a "b" & %PATH%', "", "C:\\é 测\\"]
    source = "import ctypes, json, sys; print(json.dumps([input(), *sys.argv]), flush=True)\n"
    (machine.home / "show.py").write_text(f"{source}ctypes.windll.kernel32.ExitProcess({status})")
    assert call(machine, "show.py", *arguments)[:2] == [status, json.dumps(["typed", "show.py", *arguments])]


def test_commands_and_batch_files(machine):
    assert call(machine, "flash-attn-rocm", "--version")[1].startswith("flash_attn_rocm ")
    (machine.drives["D"] / "train.bat").write_text("@echo %1\n")
    assert call(machine, r"D:\train.bat", "word")[:2] == [0, "word"]
    status, output, errors = call(machine, r"D:\train.bat", "a&echo b")
    assert (status, output) == (2, "")
    assert "cmd.exe would interpret the '&'" in errors


def test_terminating_run_ends_the_program(machine):
    caller = f"""
import subprocess, sys
program = "import time; print(flush=True); time.sleep(40); print('survived')"
run = subprocess.Popen([sys.executable, *{RUN}, "-c", program], stdout=subprocess.PIPE)
run.stdout.readline()
run.terminate()
print(run.stdout.read())
"""
    assert machine.run(machine.python, "-c", caller).strip() == "b''"
    assert pth_files(machine)
    # The next run removes that one, and a run within it leaves the outer one's alone.
    inner = f"import glob, subprocess, sys; subprocess.run([sys.executable, *{RUN}, '-c', '']); "
    inner += "print(len(glob.glob('python_embeded/Lib/site-packages/flash_attn_rocm*.pth')))"
    assert call(machine, "-c", inner)[:2] == [0, "1"]
    assert not pth_files(machine)


def test_ctrl_c_is_left_to_the_program(machine):
    """Wine sends it to every process of the console, as Windows does. The caller gets a console of its own."""
    program = "import ctypes, time\ntry: ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0); time.sleep(20)\n"
    program += "except KeyboardInterrupt: time.sleep(1); raise SystemExit(5)"
    caller = CALLER.replace("capture_output=True", "capture_output=True, creationflags=subprocess.CREATE_NO_WINDOW")
    status, _, errors = json.loads(machine.run(machine.python, "-c", caller, json.dumps(["-c", program])))
    assert status == 5
    assert errors.startswith("flash_attn_rocm: nothing was patched")
