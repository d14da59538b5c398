"""`abreast model`. It also takes the flags of Torch-TensorRT's `perf_run.py`, which its help leaves out."""

from pathlib import Path
from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared import options
from abreast.commands.shared.options import Texts, option

Text = str | None
_PERF_RUN_MODELS = {
    "bert_base_uncased": "hf:google-bert/bert-base-uncased",
    "gpt2": "hf:openai-community/gpt2",
    "vit": "timm:vit_base_patch16_224",
    "vit_large": "timm:vit_giant_patch14_224",
    "google_vit": "hf:google/vit-base-patch16-224",
    "efficientnet_b0": "timm:efficientnet_b0",
}


def _perf_run_option(*names: str) -> Any:
    return typer.Option(*names, hidden=True)


def command(
    model: Annotated[
        Text,
        typer.Argument(
            metavar="MODEL",
            help="hf:ID, timm:NAME, torchvision:NAME, file.py:factory, a model file, or a YAML or TOML config.",
            show_default=False,
        ),
    ] = None,
    backend: Annotated[
        Texts,
        option(
            "--backend",
            "--backends",
            metavar="LIST",
            help="eager, torchscript, compile[:MODE], aoti, cudagraph, onnxruntime[:PROVIDER], openvino, iree, "
            "tensorrt, torch-tensorrt, or all (the default). Add :KEY=VALUE for an option. The first is the baseline.",
        ),
    ] = None,
    precision: Annotated[
        Texts,
        option(
            "--precision",
            metavar="LIST",
            help="fp32 (the default), tf32, fp16, bf16, autocast, int8[:dynamic|static|weights].",
        ),
    ] = None,
    batch_size: Annotated[
        Texts, option("--batch-size", "--batch_size", metavar="LIST", help="Default: that of the inputs, or 1.")
    ] = None,
    inputs: Annotated[
        Text,
        option(
            "--inputs",
            metavar="SHAPES|FILE",
            help="'(1,3,224,224)@fp32;(1,128)@int64', .npz, .safetensors, "
            "a .txt file with one text on each line, or a folder of images or audio.",
        ),
    ] = None,
    seq_len: Annotated[
        Texts, option("--seq-len", metavar="LIST", help="Tokens in a text input. Default: 128, or the longest text.")
    ] = None,
    calibration: Annotated[Text, option("--calibration", metavar="FILE", help="Real inputs for int8.")] = None,
    max_samples: Annotated[
        int | None,
        option("--max-samples", metavar="N", help="Samples to judge. Default: 256, or fewer if they are slow."),
    ] = None,
    labels: Annotated[Text, option("--labels", metavar="FILE", help="The right class of each input.")] = None,
    metric: Annotated[Text, option("--metric", metavar="FILE.py:NAME", help="Your own measure of the outputs.")] = None,
    task: Annotated[
        Text, option("--task", metavar="NAME", help="What the output is: classes, tokens, embeddings or values.")
    ] = None,
    require: Annotated[
        Texts, option("--require", metavar="LIMIT", help="Such as 'top1_agreement>=0.99', in place of the defaults.")
    ] = None,
    reference: Annotated[Text, option("--reference", metavar="MODEL", help="Gives the right answers.")] = None,
    onnx: Annotated[Text, option("--onnx", metavar="FILE", help="Use this file in place of an export.")] = None,
    tolerance: Annotated[
        Texts, option("--tolerance", metavar="PRECISION=N", help="The relative error that is still right.")
    ] = None,
    random_weights: Annotated[bool, option("--random-weights", help="Fetch no weights.")] = False,
    device: Annotated[Text, option("--device", metavar="NAME", help="Default: the first GPU, or else cpu.")] = None,
    threads: Annotated[Texts, option("--threads", metavar="LIST", help="Default: the physical cores.")] = None,
    cpus: options.Cpus = None,
    save_artifacts: Annotated[
        Text, option("--save-artifacts", metavar="FOLDER", help="Copy each row's exported or compiled files here.")
    ] = None,
    python: options.Python = None,
    requirements: options.With = None,
    select: options.Select = None,
    smoke: options.Smoke = False,
    threshold: options.Threshold = None,
    timeout: options.Timeout = None,
    max_time: options.MaxTime = None,
    max_pairs: Annotated[int | None, option("--max-pairs", metavar="N", help="Sets of processes. Default: 8.")] = None,
    one_at_a_time: options.OneAtATime = False,
    timer: options.Timer = None,
    l2: options.L2 = None,
    cache_dir: options.CacheDir = None,
    store: options.Store = None,
    metadata: options.Metadata = None,
    fail_on: options.FailOn = None,
    format: options.OutputFormat = options.Format.table,
    output: options.Output = None,
    model_file: Annotated[Text, _perf_run_option("--model", "--config")] = None,
    torch_model: Annotated[Text, _perf_run_option("--model_torch")] = None,
    report: Annotated[Path | None, _perf_run_option("--report")] = None,
    min_block_size: Annotated[int | None, _perf_run_option("--min_block_size")] = None,
    optimization_level: Annotated[int | None, _perf_run_option("--optimization_level")] = None,
    ignored_values: Annotated[Texts, _perf_run_option("--iterations", "--calibration_cache")] = None,
    ignored_flags: Annotated[bool, _perf_run_option("--truncate", "--is_trt_engine", "--immutable_weights")] = False,
) -> None:
    """Find the fastest backend and precision whose outputs are still right."""
    arguments = dict(locals())
    from abreast.commands.shared.output import run_and_report  # It is imported late, so that --help stays quick.

    for name in ("model", "format", "output", "model_file", "torch_model", "report", "ignored_values", "ignored_flags"):
        del arguments[name]
    source = model or _perf_run_model(torch_model) or model_file or onnx
    if not source:
        raise abreast.UsageError("Name the model: hf:ID, timm:NAME, torchvision:NAME, file.py:factory, or a file.")
    report_files = list(output or [])
    if report:
        report_files.append(report)
    settings = options.as_keywords(arguments)
    raise typer.Exit(
        run_and_report(lambda progress: abreast.model(source, progress=progress, **settings), format, report_files)
    )


def _perf_run_model(name: str | None) -> str | None:
    """Return the model that `--model_torch` means. `perf_run.py` takes a file, or the name of a model that it knows."""
    if not name or ":" in name or Path(name).exists():
        return name
    if name in _PERF_RUN_MODELS:
        return _PERF_RUN_MODELS[name]
    return f"hf:{name}" if "/" in name else f"torchvision:{name}"


def register(app: typer.Typer) -> None:
    app.command("model")(command)
