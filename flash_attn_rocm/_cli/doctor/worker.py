"""Runs the functions of `probes` in a child process, which is replaced when it dies, hangs or reports an error."""

import collections
import contextlib
import importlib
import json
import queue
import signal
import subprocess
import sys
import threading
from typing import IO, Any

# The child finds the same packages as this process, and under that name the package does not import torch by itself.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; sys.argv[:] = ['flash-attn-rocm']\n"
    "from flash_attn_rocm._cli.doctor import worker; worker.serve()"
)
_ANSWER = b"flash_attn_rocm answers "  # Libraries print to the same pipe.
_PATIENCE_SECONDS = 180  # A first import of torch can take a minute under a virus scanner.


class ProbeError(Exception):
    pass


class Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def call(self, function: str, *arguments: object) -> Any:
        """Return the probe's result, or raise ProbeError. A GPU's errors stick, so the next call then starts afresh."""
        process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError):  # If it is dead, its output says why.
            process.stdin.write(json.dumps([function, arguments]).encode() + b"\n")
            process.stdin.flush()
        answer = self._await_answer(process)
        if "error" in answer:
            self.close()
            raise ProbeError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            assert process.stdin is not None
            process.kill()
            with contextlib.suppress(OSError):
                process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A hung driver may not let go of it.
                process.wait(5)

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._lines = queue.SimpleQueue()
        threading.Thread(target=_forward_lines, args=(self._process.stdout, self._lines), daemon=True).start()
        return self._process

    def _await_answer(self, process: "subprocess.Popen[bytes]") -> Any:
        last_words: collections.deque[str] = collections.deque(maxlen=5)
        try:
            while line := self._lines.get(timeout=_PATIENCE_SECONDS):
                if _ANSWER in line:
                    return json.loads(line.partition(_ANSWER)[2])
                last_words.append(line.decode(errors="replace").rstrip())
            fate = f"the process died ({_describe_status(process.wait())})"
        except queue.Empty:
            fate = f"the process hung for {_PATIENCE_SECONDS} seconds"
        return {"error": "\n".join([fate, *last_words])}


def _forward_lines(pipe: IO[bytes], lines: "queue.SimpleQueue[bytes]") -> None:
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(b"")


def _describe_status(status: int) -> str:
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"status {status:#x}" if status > 255 else f"status {status}"  # Windows' crashes are known in hexadecimal.


def serve() -> None:
    """The child's loop."""
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            probes = importlib.import_module("flash_attn_rocm._cli.doctor.probes")
            answer = {"result": getattr(probes, function)(*arguments)}
        except Exception as error:
            answer = {"error": str(error) or type(error).__name__}
        print(_ANSWER.decode() + json.dumps(answer), flush=True)
