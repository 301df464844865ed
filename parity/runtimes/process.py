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
from typing import IO, Any

import psutil

from olmo_hybrid.checkpoint.errors import Refusal, UnavailableError, shorten
from olmo_hybrid.checkpoint.storage.locations import local_path
from olmo_hybrid.parity.failures import ModelRunError, lacks_memory
from olmo_hybrid.parity.options import RUNTIMES, ParityOptions

# A runtime counts as hung once it has used less than this much CPU time in this many seconds.
IDLE_SECONDS = 60
_BUSY_CPU_SECONDS = 1.0
_POLL_SECONDS = 0.2
_MAX_LOG_BYTES = 1 << 20
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): .+")
_ENGINE_ERROR = re.compile("Engine|Worker")
# How vLLM and CUDA say that other processes hold the device or its memory, or that there is none.
_DEVICE_UNAVAILABLE = re.compile(
    r"less than (desired [CG]PU memory utilization|requested memory)|Error in memory profiling"
    r"|No available memory for the cache blocks|available KV cache memory \("
    r"|busy or unavailable|CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)|CUDNN_STATUS_ALLOC_FAILED"
    r"|unhandled cuda error|No CUDA GPUs are available|Failed to infer device type"
)
_LAUNCHER = Path(__file__).parent / "scripts" / "launch.py"
# These keep a runtime offline, in one process, and in full float32.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "MLX_ENABLE_TF32": "0",
    "NVIDIA_TF32_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class RuntimeFailure(ModelRunError):
    """The runtime works, but it cannot load or run this export."""

    def __init__(self, message: str, version: str) -> None:
        super().__init__(message)
        self.version = version


def runtime_python(options: ParityOptions) -> str:
    """Return the path of the runtime's Python. The option may name it, or its environment."""
    path = local_path(options.runtime_python or sys.executable)
    python = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if not python:
        raise Refusal(
            "invalid_runtime_python",
            f"--runtime-python {path} is not a program.",
            f"Give the python of the environment that has {RUNTIMES[str(options.runtime)]}.",
        )
    # Links are not resolved, because the link is what selects a virtual environment.
    return os.path.abspath(python)


def run_script(options: ParityOptions, folder: Path, request: dict[str, Any]) -> str:
    """Have the runtime write `trace.safetensors`, and return the runtime's version.

    Args:
        options: They name the runtime, its Python and the time limit.
        folder: A temporary folder for the request, the log and the trace.
        request: The arguments of the runtime's script.

    Raises:
        RuntimeFailure: If the runtime cannot load or run the export.
        Refusal: If the runtime is missing, hangs or crashes, which says nothing about the export.
    """
    name = RUNTIMES[str(options.runtime)]
    python = runtime_python(options)
    (folder / "request.json").write_text(json.dumps(request))
    (folder / "status.json").write_text("{}")
    with open(folder / "log", "w+b") as log_file:
        process = _start(python, str(options.runtime), folder, log_file)
        why_stopped = _supervise(process, options.runtime_timeout)
        log_file.seek(max(0, os.fstat(log_file.fileno()).st_size - _MAX_LOG_BYTES))
        log = log_file.read().decode(errors="replace")

    status = json.loads((folder / "status.json").read_text() or "{}")
    stage = status.get("stage")
    version = shorten(status.get("version", ""), 40)
    if stage == "done":
        return version

    runtime = f"{name} {version}".strip()
    last_line = shorten(log.strip().rpartition("\n")[2], 300).rstrip(".") or "nothing"
    if why_stopped:
        raise UnavailableError(
            "runtime_stopped",
            f"{runtime} {why_stopped}, so it was stopped and there is no verdict. "
            f"It last printed: {last_line}.",
            "Check that environment, and run again.",
        )
    if "error" not in status:
        raise UnavailableError(
            "runtime_crashed",
            f"{runtime} crashed in {python} ({_describe_exit(process.returncode)}), so there is "
            f"no verdict. It last printed: {last_line}.",
            "Check that environment, and free memory.",
        )

    error = shorten(_original_error(status["error"], log), 400).rstrip(".")
    if stage == "import":
        raise Refusal(
            "missing_dependency",
            f"{python} cannot import {name} ({error}).",
            "Install it in an environment of its own, and pass that python as --runtime-python.",
        )
    # An engine's own error may say only that a worker died, and any worker may have logged why.
    errors = [status["error"]]
    if _ENGINE_ERROR.search(status["error"]):
        errors += _ERROR_LINE.findall(log)
    for logged_error in errors:
        if _DEVICE_UNAVAILABLE.search(logged_error):
            raise UnavailableError(
                "device_unavailable",
                f"{runtime} found its device busy or unavailable, so there is no verdict. "
                f"It said: {shorten(logged_error, 400).rstrip('.')}.",
                "Wait until the device is free, or choose another with CUDA_VISIBLE_DEVICES.",
            )
    if any(lacks_memory(logged_error) for logged_error in errors):
        raise UnavailableError(
            "out_of_memory",
            f"{runtime} ran out of memory ({error}), so there is no verdict.",
            "Free some memory, and run again.",
        )
    raise RuntimeFailure(f"{runtime} cannot {stage} it: {error}", version)


def _start(python: str, runtime: str, folder: Path, log_file: IO[bytes]) -> psutil.Popen:
    try:
        return psutil.Popen(
            [python, str(_LAUNCHER), runtime, str(folder)],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            cwd=folder,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
        )
    except OSError as error:
        raise Refusal(
            "invalid_runtime_python",
            f"Cannot start {python}: {error.strerror}.",
            "Check --runtime-python.",
        ) from None


def _supervise(process: psutil.Popen, timeout: float) -> str | None:
    """Wait for a process, then kill all that it started. Return why, if it had to be stopped."""
    cpu_seconds: dict[psutil.Process, float] = {}
    start_time = time.monotonic()
    last_busy_time = start_time
    last_busy_cpu = 0.0
    try:
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    times = member.cpu_times()
                    cpu_seconds[member] = times.user + times.system
            now = time.monotonic()
            total_cpu = sum(cpu_seconds.values())
            if total_cpu - last_busy_cpu > _BUSY_CPU_SECONDS:
                last_busy_time = now
                last_busy_cpu = total_cpu
            if now - start_time > timeout:
                return f"ran for over {timeout:g} s (see --runtime-timeout)"
            if now - last_busy_time > IDLE_SECONDS:
                return f"hung, doing nothing for {IDLE_SECONDS} s"
            time.sleep(_POLL_SECONDS)
        return None
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        # Some workers leave the process group.
        for member in cpu_seconds:
            with suppress(psutil.Error):
                member.kill()
        process.communicate()


def _describe_exit(returncode: int) -> str:
    if returncode < 0:
        return signal.strsignal(-returncode) or str(returncode)
    return f"exit status {returncode}"


def _original_error(error: str, log: str) -> str:
    """Return a worker's own error from the log, if the engine says only that the worker died."""
    if _ENGINE_ERROR.search(error):
        for logged_error in _ERROR_LINE.findall(log):
            if not _ENGINE_ERROR.search(logged_error):
                return logged_error
    return error
