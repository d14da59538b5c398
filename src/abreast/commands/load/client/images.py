"""Images for prompts, as data URLs: synthetic ones, and those that a file of prompts names."""

import base64
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from abreast.common.errors import UsageError

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MEDIA_TYPES = {_PNG_SIGNATURE: "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp", b"BM": "bmp"}
_MAX_FILE_BYTES = 1 << 26
# Noise in four colours takes about as many bytes as a photograph in JPEG. It also gives the head of the file a length
# that is a multiple of three, so that the base64 of the head and that of the rest can be joined.
_COLOURS = 4


class SyntheticImages:
    """Makes PNG images of noise. No two are alike, because servers cache what they have computed for an image.

    Encoding an image takes milliseconds, which would delay other requests. So the pixels are encoded once, as indexes
    into a palette, and each image only has a new palette.
    """

    def __init__(self, width: int, height: int) -> None:
        bits_per_index, indexed_colour = 8, 3
        header = struct.pack(">IIBBxxx", width, height, bits_per_index, indexed_colour)
        self._opening = _PNG_SIGNATURE + _png_chunk(b"IHDR", header)
        rows = np.random.default_rng().integers(_COLOURS, size=(height, 1 + width), dtype=np.uint8)
        rows[:, 0] = 0  # Each row starts with the number of its filter, and 0 is none.
        pixels = _png_chunk(b"IDAT", zlib.compress(rows.tobytes(), level=1))
        self._rest = base64.b64encode(pixels + _png_chunk(b"IEND", b"")).decode()

    def new_url(self) -> str:
        head = self._opening + _png_chunk(b"PLTE", os.urandom(3 * _COLOURS))
        return f"data:image/png;base64,{base64.b64encode(head).decode()}{self._rest}"


def _png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def file_url(path: Path, location: str) -> str:
    """Return the data URL of an image file. Any other file is refused, so that a dataset cannot have it sent."""
    try:
        data = path.read_bytes() if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES else None
    except OSError as error:
        raise UsageError(f"{location}: cannot read the image {path}: {error.strerror}.") from None
    if data is None:
        raise UsageError(f"{location}: there is no image of up to {_MAX_FILE_BYTES >> 20} MiB at {str(path)[:200]}.")
    for signature, media_type in _MEDIA_TYPES.items():
        if data.startswith(signature):
            return f"data:image/{media_type};base64,{base64.b64encode(data).decode()}"
    raise UsageError(f"{location}: {path} is not a PNG, JPEG, GIF, WebP or BMP image.")
