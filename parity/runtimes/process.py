"""Run a runtime's script in its own Python, and leave no process of it behind."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.storage.locations import local_path
from olmo_hybrid.parity.failures import ModelRunError, lacks_memory
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions

IDLE_SECONDS = 60
_BUSY_CPU_SECONDS = 1.0
_POLL_SECONDS = 0.2
_LOG_BYTES = 1 << 20
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): .+")
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "MLX_ENABLE_TF32": "0",
    "NVIDIA_TF32_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class RuntimeFailure(ModelRunError):
    def __init__(self, message: str, version: str) -> None:
        super().__init__(message)
        self.version = version


def runtime_python(options: ParityOptions) -> str:
    """An interpreter or its environment. Links stay, since a link is what makes a venv."""
    path = local_path(options.runtime_python or sys.executable)
    if not (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)):
        raise Refusal(
            "invalid_runtime_python",
            f"--runtime-python {path} is not a program.",
            f"Give the python of the environment that has {RUNTIMES[str(options.runtime)]}.",
        )
    return os.path.abspath(found)


def run_script(options: ParityOptions, folder: Path, request: dict[str, Any]) -> str:
    """Have the runtime write `trace.safetensors` in `folder`. Gives its version."""
    name, python = RUNTIMES[str(options.runtime)], runtime_python(options)
    (folder / "request.json").write_text(json.dumps(request))
    (folder / "status.json").write_text("{}")
    command: list[Any] = [
        python,
        Path(__file__).parent / "scripts" / "launch.py",
        str(options.runtime),
        folder,
    ]
    with open(folder / "log", "w+b") as log:
        try:
            process = psutil.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=os.environ | _SETTINGS,
                start_new_session=True,
            )
        except OSError as error:
            raise Refusal(
                "invalid_runtime_python",
                f"Cannot start {python}: {error.strerror}.",
                "Check --runtime-python.",
            ) from None
        stall = _supervise(process, options.runtime_timeout)
        log.seek(max(0, os.fstat(log.fileno()).st_size - _LOG_BYTES))
        printed = log.read().decode(errors="replace")
    status = json.loads((folder / "status.json").read_text() or "{}")
    stage, version = status.get("stage"), shorten(status.get("version", ""), 40)
    runtime, last = f"{name} {version}".strip(), shorten(printed.strip().rpartition("\n")[2], 300)
    if stage == "done":
        return version
    if stall:
        raise UnavailableError(
            "runtime_stopped",
            f"{runtime} {stall}, so it was stopped and there is no verdict. "
            f"It last said: {last or 'nothing'}",
            "Check that environment, and run again.",
        )
    if "error" not in status:
        code = process.returncode
        how = (signal.strsignal(-code) or code) if code < 0 else f"exit status {code}"
        raise UnavailableError(
            "runtime_crashed",
            f"{runtime} crashed in {python} ({how}), so there is no verdict. "
            f"It last said: {last or 'nothing'}",
            "Check that environment, and free memory.",
        )
    # A worker's own error is in the log, and the engine says only that it died.
    inner = _ERROR_LINE.findall(printed) if re.search("Engine|Worker", status["error"]) else []
    said = shorten(
        next((e for e in inner if not re.search("Engine|Worker", e)), status["error"]), 400
    ).rstrip(".")
    if stage == "import":
        raise Refusal(
            "missing_dependency",
            f"{python} cannot import {name} ({said}).",
            "Install it in an environment of its own, and pass that python as --runtime-python.",
        )
    if lacks_memory(said):
        raise UnavailableError(
            "out_of_memory",
            f"{runtime} ran out of memory ({said}), so there is no verdict.",
            "Free some memory, and run again.",
        )
    raise RuntimeFailure(f"{runtime} cannot {stage} it: {said}", version)


def _supervise(process: psutil.Popen, timeout: float) -> str | None:
    """Wait for its end, and then end all that it started. Says why, if it had to be stopped."""
    family: dict[psutil.Process, float] = {}
    start = busy_at = time.monotonic()
    busy_cpu = 0.0
    try:
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    family[member] = sum(member.cpu_times()[:2])
            now, cpu = time.monotonic(), sum(family.values())
            if cpu - busy_cpu > _BUSY_CPU_SECONDS:
                busy_at, busy_cpu = now, cpu
            if now - start > timeout:
                return f"ran for over {timeout:g} s (see --runtime-timeout)"
            if now - busy_at > IDLE_SECONDS:
                return f"hung, doing nothing for {IDLE_SECONDS} s"
            time.sleep(_POLL_SECONDS)
        return None
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        # Some start sessions of their own.
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        process.communicate()
