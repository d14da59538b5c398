"""A Triton matrix product, tuned on an NVIDIA GPU: abreast tune examples/kernels/bench_triton.py --timer events"""

import abreast

try:
    import torch
    import triton
    import triton.language as tl
except ImportError as error:
    raise abreast.Unsupported(f"It needs {error.name}.") from None


@triton.jit
def product(left, right, out, N: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, N, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        total += tl.dot(tl.load(left + rows * N + inner[None, :]), tl.load(right + inner[:, None] * N + columns))
    tl.store(out + rows * N + columns, total.to(tl.float16))


BLOCKS = [16, 32, 64, 128, 256]


@abreast.benchmark(
    params={"n": [1024, 4096]},
    knobs={"rows": BLOCKS, "columns": BLOCKS, "depth": BLOCKS, "warps": [2, 4, 8], "stages": range(1, 6)},
)
def matmul(n, rows=32, columns=32, depth=32, warps=4, stages=2):
    if not torch.cuda.is_available():
        raise abreast.Unsupported("It needs an NVIDIA GPU.")

    def multiply(left, right):
        out = torch.empty_like(left)
        product[n // rows, n // columns](left, right, out, n, rows, columns, depth, num_warps=warps, num_stages=stages)
        return out

    matrices = tuple(torch.randn(n, n, device="cuda", dtype=torch.float16) for _ in range(2))
    return abreast.Work(multiply, matrices, flops=2 * n**3, bytes=6 * n**2, reference=torch.matmul)
