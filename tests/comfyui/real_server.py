"""A real ComfyUI on the CPU and on loopback. Its settings and outputs go to a folder of the test's."""

import collections
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch

import flash_attn_rocm
from flash_attn_rocm.__main__ import main
from flash_attn_rocm._machine import variables

FOLDER_VARIABLE, PYTHON_VARIABLE = "FLASH_ATTN_ROCM_TEST_COMFYUI", "FLASH_ATTN_ROCM_TEST_COMFYUI_PYTHON"
NODES_VARIABLE = "FLASH_ATTN_ROCM_TEST_COMFYUI_NODES"
PACKAGE_PARENT = Path(flash_attn_rocm.__file__).parents[1]
PATIENCE_SECONDS = 600


def other_packs():
    folder = variables.read_path(NODES_VARIABLE)
    return sorted(Path(folder).absolute().iterdir()) if folder else []


def command(base, *flags):
    """Install our nodes under `base`, and return the command that starts ComfyUI there."""
    (base / "custom_nodes").mkdir()
    assert main(["comfyui", "install", str(base)]) == 0
    python = variables.read_path(PYTHON_VARIABLE) or sys.executable
    own_files = ["--base-directory", base, "--database-url", "sqlite:///:memory:"]
    offline = ["--listen", "127.0.0.1", "--disable-api-nodes", "--disable-auto-launch"]
    return [
        python,
        Path(variables.read_path(FOLDER_VARIABLE)).resolve() / "main.py",
        "--cpu",
        *own_files,
        *offline,
        *flags,
    ]


def environment(package_parent=PACKAGE_PARENT):
    return {**os.environ, "PYTHONPATH": str(package_parent), "HF_HUB_OFFLINE": "1"}


@contextlib.contextmanager
def serve(base, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = command(base, "--port", str(port), *flags)
    for pack in other_packs():
        (base / "custom_nodes" / pack.name).symlink_to(pack)
    shutil.copy(Path(__file__).with_name("tiny_models.py"), base / "custom_nodes")
    with (base / "log.txt").open("wb") as log:
        process = subprocess.Popen(arguments, cwd=base, env=environment(), stdout=log, stderr=log)
    try:
        server = Server(process, port, base)
        server.wait_for(lambda: f"127.0.0.1:{port}" in server.log())
        yield server
    finally:
        process.kill()
        process.wait()


class Server:
    def __init__(self, process, port, base):
        self.process, self.url, self.base = process, f"http://127.0.0.1:{port}", base
        self.report = {"kernels": {}}

    def log(self):
        return (self.base / "log.txt").read_text(errors="replace")

    def last_count(self):
        """The line that follows a prompt."""
        return re.findall(r"flash_attn_rocm: (.*)", self.log())[-1]

    def wait_for(self, answer):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := answer()):
            assert self.process.poll() is None, self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.1)
        return value

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from error

    def run(self, graph, last):
        """Run {id: (class, inputs)}. Return the output of node `last`, and how often our kernels ran for it."""
        path = self.base / f"{os.urandom(8).hex()}.pt"
        graph = {**graph, "save": ("save_result", {"value": [last, 0], "path": str(path)})}
        prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}
        job = self.ask("/prompt", {"prompt": prompt})["prompt_id"]
        history = self.wait_for(lambda: self.ask(f"/history/{job}"))[job]
        assert history["status"]["status_str"] == "success", self.log()
        before, self.report = self.report, json.loads(history["outputs"]["save"]["report"][0])
        return torch.load(path), collections.Counter(self.report["kernels"]) - collections.Counter(before["kernels"])
