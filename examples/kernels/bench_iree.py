"""Four kernels compiled by IREE in several ways, checked against numpy and timed beside it.

abreast run examples/kernels/bench_iree.py
abreast tune examples/kernels/bench_iree.py --trials 60 --setup-timeout 5s
"""

import functools
import os

import numpy as np

import abreast

TYPES = {"float32": "f32", "float64": "f64"}
STRATEGIES = {
    "plain": [],
    "data-tiled": ["--iree-opt-data-tiling"],
    "undistributed": ["--iree-llvmcpu-disable-distribution"],
}
WAYS = {"way": ["numpy", *STRATEGIES]}
TILES = [8, 16, 32, 64, 128, 256, 512]


@functools.cache
def runtime():
    import iree.runtime

    iree.runtime.flags.parse_flags(f"--task_topology_group_count={len(os.sched_getaffinity(0))}")
    return iree.runtime.Config("local-task")


def compiled(operation, shapes, result, dtype, flags):
    """`operation` reads %0, %1 and so on, and writes to %out, which holds zeros."""
    import iree.compiler
    import iree.runtime

    *given, returned = (f"tensor<{'x'.join(map(str, shape))}x{TYPES[dtype]}>" for shape in (*shapes, result))
    operands = f"ins({', '.join(f'%{n}' for n in range(len(given)))} : {', '.join(given)}) outs(%out : {returned})"
    source = f"""
        func.func @main({", ".join(f"%{n}: {kind}" for n, kind in enumerate(given))}) -> {returned} {{
          %zero = arith.constant 0.0 : {TYPES[dtype]}
          %empty = tensor.empty() : {returned}
          %out = linalg.fill ins(%zero : {TYPES[dtype]}) outs(%empty : {returned}) -> {returned}
          %result = {operation.replace("OPERANDS", operands).replace("RESULT", returned)}
          return %result : {returned}
        }}"""
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-input-demote-f64-to-f32=false", *flags]
    binary = iree.compiler.compile_str(source, target_backends=["llvm-cpu"], extra_args=flags)
    return iree.runtime.load_vm_module(iree.runtime.VmModule.copy_buffer(runtime().vm_instance, binary), runtime()).main


def kernel(way, operation, reference, shapes, dtype, flops):
    arrays = [np.random.rand(*shape).astype(dtype) for shape in shapes]
    expected = reference(*arrays)
    about = {"flops": flops, "bytes": sum(array.nbytes for array in (*arrays, expected))}
    if way == "numpy":
        return abreast.Work(reference, arrays, **about)
    import iree.runtime

    main = compiled(operation, shapes, expected.shape, dtype, STRATEGIES[way])
    placed = [iree.runtime.asdevicearray(runtime().device, array) for array in arrays]
    # The arrays are on the device already. They are arguments so that abreast knows their dtype.
    return abreast.Work(lambda *_: main(*placed).to_host(), arrays, reference=reference, **about)


@abreast.benchmark(params={"n": [128, 512], "dtype": list(TYPES)}, variants=WAYS)
def matmul(n, dtype, way):
    return kernel(way, "linalg.matmul OPERANDS -> RESULT", np.matmul, [(n, n), (n, n)], dtype, 2 * n**3)


@abreast.benchmark(params={"side": [16, 56], "dtype": list(TYPES)}, variants=WAYS)
def convolution(side, dtype, way, channels=32):
    def reference(image, filters):
        windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))
        return np.tensordot(windows, filters, ((4, 5, 3), (0, 1, 2)))

    shapes = [(1, side + 2, side + 2, channels), (3, 3, channels, channels)]
    flops = 2 * 9 * (side * channels) ** 2
    return kernel(way, "linalg.conv_2d_nhwc_hwcf OPERANDS -> RESULT", reference, shapes, dtype, flops)


@abreast.benchmark(params={"n": [256, 1024], "dtype": list(TYPES)}, variants=WAYS)
def transpose(n, dtype, way):
    return kernel(way, "linalg.transpose OPERANDS permutation = [1, 0]", lambda x: x.T.copy(), [(n, n)], dtype, 0)


@abreast.benchmark(params={"n": [256, 2048], "dtype": list(TYPES)}, variants=WAYS)
def reduction(n, dtype, way):
    operation = "linalg.reduce { arith.addf } OPERANDS dimensions = [1]"
    return kernel(way, operation, lambda x: x.sum(1), [(n, n)], dtype, n * n)


@abreast.benchmark(
    params={"n": [512]},
    knobs={
        "tile_m": TILES,
        "tile_n": TILES,
        "vector_m": [1, 2, 4, 8, 16, 32],
        "vector_n": [4, 8, 16, 32, 64, 128],
        "vector_k": [1, 2, 4, 8, 16],
    },
    constraint=lambda tile_m, tile_n, vector_m, vector_n: vector_m <= tile_m and vector_n <= tile_n,
)
def tiled_matmul(n, tile_m=64, tile_n=64, vector_m=4, vector_n=8, vector_k=1):
    operation = f"""linalg.matmul {{compilation_info = #iree_codegen.compilation_info<
        lowering_config = #iree_cpu.lowering_config<distribution = [{tile_m}, {tile_n}, 0],
            vector_common_parallel = [{vector_m}, {vector_n}, 0], vector_reduction = [0, 0, {vector_k}]>,
        translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>>
        }} OPERANDS -> RESULT"""
    return kernel("plain", operation, np.matmul, [(n, n), (n, n)], "float32", 2 * n**3)
