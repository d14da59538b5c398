"""A model, and a loop round it on each runtime as one would write it without abreast.

    python benchmarks/hand_loops.py BACKEND FOLDER THREADS

For each number on standard input, it prints the seconds of so many calls. FOLDER holds the backend's artifacts.
"""

import sys
import time


def network():
    """Four feed-forward blocks of a small transformer, on 128 tokens."""
    import torch
    from torch import nn

    blocks = [[nn.LayerNorm(384), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)] for _ in range(4)]
    return nn.Sequential(*(layer for block in blocks for layer in block)).eval(), (torch.randn(1, 128, 384),)


def on_torch(backend, folder, threads):
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, (x,) = network()
    if backend == "torchscript":
        model = torch.jit.freeze(torch.jit.load(f"{folder}/model.pt").eval())
    elif backend == "compile":
        model = torch.compile(model)
    elif backend == "aoti":
        model = torch._inductor.aoti_load_package(f"{folder}/model.pt2")
    return lambda: model(x)


def prepare(backend, folder, threads):
    import numpy as np

    x = np.random.default_rng(0).standard_normal((1, 128, 384), np.float32)
    if backend == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, ["CPUExecutionProvider"])
        return lambda: session.run(None, {"input_0": x})
    if backend == "openvino":
        import openvino

        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        request = openvino.Core().compile_model(f"{folder}/model.xml", "CPU", config).create_infer_request()
        return lambda: request.infer([x])
    if backend == "iree":
        import iree.runtime

        iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
        module = iree.runtime.load_vm_flatbuffer_file(f"{folder}/model.vmfb", driver="local-task")
        return lambda: module.main_graph(x)
    return on_torch(backend, folder, threads)


if __name__ == "__main__":
    call = prepare(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    for _ in range(10):
        call()
    print(flush=True)
    for line in sys.stdin:
        began = time.perf_counter()
        for _ in range(int(line)):
            call()
        print(time.perf_counter() - began, flush=True)
