"""What the machine allows, for comparison.

python -m benchmarks.limits copy FOLDER OUT   read every file, and write half as many bytes
python -m benchmarks.limits read FOLDER...    read every file
python -m benchmarks.limits matmul TOKENS     print float32 FLOP/s on a matrix of the 7B
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PIECE = 1 << 20


def transfer(folders: list[str], out: str | None) -> None:
    files = [
        path for folder in folders for path in sorted(Path(folder).rglob("*")) if path.is_file()
    ]
    sizes = [path.stat().st_size for path in files]
    target = os.open(out, os.O_WRONLY | os.O_CREAT) if out else None
    if target:
        os.posix_fallocate(target, 0, sum(sizes) // 2)

    def move(index: int) -> None:
        buffer, offset = memoryview(bytearray(_PIECE)), sum(sizes[:index]) // 2
        with open(files[index], "rb", buffering=0) as stream:
            while count := stream.readinto(buffer):
                if target:
                    offset += os.pwrite(target, buffer[: count // 2], offset)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(move, range(len(files))))


def matmul_rate(tokens: int) -> float:
    import torch

    x, weight = torch.randn(tokens, 3840), torch.randn(11_008, 3840)
    x @ weight.T
    start = time.perf_counter()
    for _ in range(20):
        x @ weight.T
    return 20 * 2 * tokens * weight.numel() / (time.perf_counter() - start)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command == "matmul":
        print(matmul_rate(int(arguments[0])))
    elif command == "copy":
        transfer(arguments[:1], arguments[1])
    else:
        transfer(arguments, None)
