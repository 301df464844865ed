"""Do the least work that a command needs, to find the machine's own limits.

python -m benchmarks.limits copy FOLDER OUT   read every file, and write half as many bytes
python -m benchmarks.limits read FOLDER...    read every file
python -m benchmarks.limits matmul TOKENS     print float32 FLOP/s on an MLP matrix of the 7B
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BUFFER_BYTES = 1 << 20


def read_files(folders: list[str], out: str | None = None) -> None:
    """Read every file in parallel.

    Args:
        folders: The folders to read.
        out: A file that gets half as many bytes, as when float32 is converted to bfloat16.
    """
    files = []
    for folder in folders:
        files += [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
    sizes = [path.stat().st_size for path in files]
    descriptor = None
    if out:
        descriptor = os.open(out, os.O_WRONLY | os.O_CREAT)
        os.posix_fallocate(descriptor, 0, sum(sizes) // 2)

    def read_file(index: int) -> None:
        buffer = memoryview(bytearray(_BUFFER_BYTES))
        offset = sum(sizes[:index]) // 2
        with open(files[index], "rb", buffering=0) as stream:
            while count := stream.readinto(buffer):
                if descriptor is not None:
                    offset += os.pwrite(descriptor, buffer[: count // 2], offset)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(read_file, range(len(files))))


def matmul_flops_per_second(num_tokens: int) -> float:
    """Return the speed of one MLP projection of the 7B on this many tokens."""
    import torch

    hidden_states = torch.randn(num_tokens, 3840)
    weight = torch.randn(11_008, 3840)
    repeats = 20
    torch.matmul(hidden_states, weight.T)  # Warm up.
    start = time.perf_counter()
    for _ in range(repeats):
        torch.matmul(hidden_states, weight.T)
    return repeats * 2 * num_tokens * weight.numel() / (time.perf_counter() - start)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "matmul":
        print(matmul_flops_per_second(int(arguments[0])))
    elif command == "copy":
        read_files([arguments[0]], out=arguments[1])
    else:
        read_files(arguments)
