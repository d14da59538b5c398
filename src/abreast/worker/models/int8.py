"""int8 quantisation of a torch module on the CPU: dynamic, or of its weights alone.

torchao does the work where it can. It has no recurrent layers, and TorchScript cannot trace its tensors. Those two
cases use torch's own deprecated quantiser, as long as the installed torch has it.
"""

import re
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from abreast.common.errors import Unsupported, describe_error, require
from abreast.worker.models.torch_compat import ignore_deprecation

_RECURRENT_LAYERS = {nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell}  # those that torch's own quantiser takes
_HEAVY_LAYERS = (nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase)
_TORCHAO_WEIGHTS = ("Int8Tensor", "LinearActivationQuantizedTensor")  # the second is from older releases


def quantise(module: Any, device: str, for_tracing: bool, weights_only: bool = False) -> None:
    """Quantise the module in place. Raise Unsupported if most of its work would stay in fp32."""
    if device != "cpu":
        raise Unsupported("torch's int8 rows run only on the CPU.")
    has_recurrent_layers = any(type(layer) in _RECURRENT_LAYERS for layer in module.modules())
    torch_has_quantiser = hasattr(getattr(torch.ao, "quantization", None), "quantize_dynamic")
    if torch_has_quantiser and not weights_only and (for_tracing or has_recurrent_layers):
        _quantise_with_torch(module)
    else:
        _quantise_with_torchao(module, weights_only)


def quantiser_of(module: Any) -> str | None:
    """Return the library whose int8 layers the module has, or None if it has no such layers."""
    if isinstance(module, torch.jit.ScriptModule):
        has_int8_layers = bool(re.search("quantized::|::quantized_", str(module.inlined_graph)))
    elif any(_is_torchao_int8(weight) for weight in module.parameters()):
        return f"torchao {sys.modules['torchao'].__version__}"
    else:
        has_int8_layers = any(".quantized." in type(layer).__module__ for layer in module.modules())
    return "torch.ao" if has_int8_layers else None


def _is_torchao_int8(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao.") and type(weight).__name__ in _TORCHAO_WEIGHTS


def _check_coverage(module: Any, layer_types: Collection[type]) -> None:
    """Raise Unsupported unless layers of these types hold most of the weights of the module's heavy layers."""
    covered = uncovered = 0
    for layer in module.modules():
        if type(layer) in layer_types:
            covered += sum(weight.numel() for weight in layer.parameters())
        elif isinstance(layer, _HEAVY_LAYERS):
            uncovered += sum(weight.numel() for weight in layer.parameters())
    if covered <= uncovered:
        names = ", ".join(sorted(layer_type.__name__ for layer_type in layer_types))
        raise Unsupported(f"int8 would cover only the {names} layers, and those do not do most of this model's work.")


def _quantise_with_torchao(module: Any, weights_only: bool) -> None:
    _check_coverage(module, {nn.Linear})
    require("torchao")
    try:
        from torchao import utils
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_
    except (ImportError, AttributeError) as error:
        raise Unsupported(
            f"This torchao is too old, or does not work with torch {torch.__version__}. {describe_error(error)}"
        ) from None

    if weights_only:
        config = Int8WeightOnlyConfig(set_inductor_config=False)
    else:
        config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        if hasattr(utils, "should_reduce_range"):  # the full range overflows on a CPU without VNNI instructions
            config.reduce_range = utils.should_reduce_range(torch.device("cpu"))
    # A subclass of Linear may use its weight in a way that torchao's tensors do not support.
    layers = {layer for layer in module.modules() if type(layer) is nn.Linear}
    quantize_(module, config, lambda layer, _name: layer in layers and not _is_torchao_int8(layer.weight))
    if skipped := sum(not _is_torchao_int8(layer.weight) for layer in layers):
        raise Unsupported(f"torchao left {skipped} of the model's {len(layers)} Linear layers in fp32.")


def _quantise_with_torch(module: Any) -> None:
    layer_types = {nn.Linear, *_RECURRENT_LAYERS}
    _check_coverage(module, layer_types)
    with ignore_deprecation(r"torch\.ao\.quantization is deprecated", r"torch\.quantize_per_tensor, "):
        torch.ao.quantization.quantize_dynamic(module, layer_types, torch.qint8, inplace=True)
