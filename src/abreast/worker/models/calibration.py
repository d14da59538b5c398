"""What a quantiser has to know: the data that it calibrates on, and whether this processor's int8 can overflow."""

import platform
from collections.abc import Callable
from typing import NamedTuple

from abreast.common.digests import digest_blocks
from abreast.worker.models import samples
from abreast.worker.models.spec import ModelCase
from abreast.worker.system import kernel

_VNNI_FLAGS = {"avx512_vnni", "avx_vnni"}


class CalibrationData(NamedTuple):
    prefix: str  # of its saved batches
    digest: str


def calibration_data(case: ModelCase, add_note: Callable[[str, str], None]) -> CalibrationData:
    """Return the batches of `--calibration` or, with a note, the inputs."""
    if not case.calibration_prefix:
        add_note(
            "calibrated-on-test-inputs", "int8 was calibrated on the inputs that it is judged on. Give --calibration."
        )
    prefix = case.calibration_prefix or case.inputs_prefix
    arrays = (array.tobytes() for batch in samples.read_batches(prefix) for array in batch)
    return CalibrationData(prefix, digest_blocks(arrays))


def needs_7_bit_weights(device: str) -> bool:
    """Return whether int8 products can overflow. Without VNNI, an x86 processor adds pairs of them in 16 bits."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device == "cpu" and is_x86 and _VNNI_FLAGS.isdisjoint(kernel.cpu_flags())
