"""In each turn, report the most FLOP/s that any one square matrix product reaches."""

import time

import torch
from common import parser, quickest_dtype
from turns import report


def best_flops_per_second(matrix: torch.Tensor) -> float:
    seconds: list[float] = []
    while sum(seconds) < 0.1:
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(seconds)


if __name__ == "__main__":
    device = parser(__doc__).parse_args().device
    sizes = (1024, 2048) if device == "cpu" else (8192, 16384)
    matrices = [torch.randn(size, size, device=device, dtype=quickest_dtype(device)) for size in sizes]
    while True:
        report({"flops_per_second": max(map(best_flops_per_second, matrices))})
