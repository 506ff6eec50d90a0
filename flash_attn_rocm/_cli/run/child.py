"""Runs the program as a child that its caller cannot tell from this process: the same streams, signals and end."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

if sys.platform == "win32":
    import struct

    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _CHILDREN_BREAK_AWAY = 9, 0x2000, 0x1000

    @contextlib.contextmanager
    def signals_held() -> Iterator[None]:
        """The console sends them to the program too. Ignoring them outright would be inherited."""
        before = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGINT, signal.SIGBREAK)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """The job ends the program if this process is terminated."""
        kernel32, limits = ctypes.WinDLL("kernel32"), struct.pack("16xI124x", _KILL_ON_CLOSE | _CHILDREN_BREAK_AWAY)
        job = ctypes.c_void_p(kernel32.CreateJobObjectW(None, None))
        kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
        child = subprocess.Popen(command, env=environment, close_fds=False)
        kernel32.AssignProcessToJobObject(job, ctypes.c_void_p(child._handle))  # type: ignore[attr-defined]
        return child.wait()

    def end_like(status: int) -> int:
        """Python exits with a signed number, and a crash's status is above 2**31."""
        return ctypes.c_int32(status).value

else:
    import resource

    _FROM_THE_TERMINAL = {signal.SIGINT, signal.SIGQUIT}
    _PASSED_ON = {*_FROM_THE_TERMINAL, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
    _HELD = {*_PASSED_ON, signal.SIGCHLD}
    _SI_KERNEL, _PR_SET_PDEATHSIG = 0x80, 1

    @contextlib.contextmanager
    def signals_held() -> Iterator[None]:
        """They are blocked rather than handled, so the program inherits what `nohup` has set to be ignored."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the status would be lost.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
        try:
            yield
        finally:
            while signal.sigtimedwait(_HELD, 0):  # They were meant for the program, which has ended.
                pass
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Return the status, which is negative for a signal. Call it with signals_held."""
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # The one signal that cannot be passed on.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)

        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)  # noqa: PLW1509
        while child.poll() is None:
            received = signal.sigwaitinfo(_HELD)
            # Ctrl+C reaches the whole group. A second one would cut short a trainer that is saving its state.
            is_from_terminal = received.si_signo in _FROM_THE_TERMINAL and received.si_code == _SI_KERNEL
            if received.si_signo in _PASSED_ON and not is_from_terminal and received.si_pid != child.pid:
                child.send_signal(received.si_signo)
        return child.returncode

    def end_like(status: int) -> int:
        """Die of the signal that the program died of, or return its status."""
        if status >= 0:
            return status
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the program's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        return 128 - status  # A container's first process survives that.
