"""Turns lines of text, and folders of images or audio, into tensors with the model's own processor."""

import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from abreast.common.errors import Unsupported, UsageError, describe_error, install_advice, require
from abreast.common.notes import Note
from abreast.worker.models import sources
from abreast.worker.models.sources import LoadedModel

_IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff")
_DECODER_TOKENS = 32  # that a decoder generates for each sample: about a sentence
_DECODER_BATCH_SIZE = 8

Tensors = dict[str, Any]


class RawInputs(NamedTuple):
    tensors: Tensors  # for the first samples
    total: int  # of the samples in the file or folder
    notes: list[Note]


class SampleBudget(NamedTuple):
    """How many samples are prepared."""

    samples: int
    seconds: float


def prepare(path: str, loaded: LoadedModel, seq_len: int | None, budget: SampleBudget) -> RawInputs:
    """Return the tensors that the model's processor makes of a file of text, or of a folder of images or audio."""
    notes: list[Note] = []
    if Path(path).is_file():
        lines = read_lines(path)
        count = len(lines)
        tensors = _tokenize(lines[: budget.samples], loaded, seq_len, notes)
    else:
        images, recordings = _files_in(Path(path), _IMAGE_ENDINGS), _files_in(Path(path), _AUDIO_ENDINGS)
        if bool(images) == bool(recordings):
            raise UsageError(f"{path} must hold either images or audio files, such as .jpg or .wav.")
        count = len(images or recordings)
        if images:
            tensors = _process_images(images[: budget.samples], loaded)
        else:
            tensors = _process_audio(recordings[: budget.samples], loaded)
    if getattr(loaded.config, "is_encoder_decoder", False) and "decoder_input_ids" in sources.parameter_names(loaded):
        tensors = _with_decoder_inputs(tensors, loaded, budget.seconds)
    return RawInputs(tensors, count, notes)


def read_lines(path: str) -> list[str]:
    """Return the lines of a text file that are not blank."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a mark decodes, but is full of zeros.
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        raise UsageError(f"{path} is empty.")
    return lines


def _files_in(folder: Path, endings: Sequence[str]) -> list[Path]:
    """Return the files with these endings in the folder and below it, sorted by path. Hidden ones are left out."""
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in endings and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _load_processor(class_name: str, loaded: LoadedModel, subject: str) -> Any:
    name = getattr(loaded.config, "name_or_path", None)
    if not name:
        raise UsageError(
            f"The model has no processor for {subject}. Give --reference hf:ID to use that model's, "
            "or give --inputs a file of tensors."
        )
    import transformers

    try:
        return getattr(transformers, class_name).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        raise UsageError(f"Cannot load the processor of {name} for {subject}. {describe_error(error)}") from None


def _check_modality(loaded: LoadedModel, input_names: Sequence[str], subject: str) -> None:
    main_input = getattr(loaded.module, "main_input_name", input_names[0])
    if main_input not in input_names:
        raise UsageError(f"--inputs gives {subject}, but the model takes {main_input}.")


def _tokenize(lines: list[str], loaded: LoadedModel, seq_len: int | None, notes: list[Note]) -> Tensors:
    """Return the lines' tokens, padded to `seq_len` or else to the longest line."""
    _check_modality(loaded, ["input_ids"], "text")
    tokenizer = _load_processor("AutoTokenizer", loaded, "text")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # transformers makes this up when the files are missing.
        raise UsageError(f"{tokenizer.name_or_path} has no tokenizer. Give --inputs a file of tensors.")
    tokenizer.padding_side = "right"  # Padding on the left would move the tokens to other positions.
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    lengths = [len(tokens) for tokens in tokenizer(lines, verbose=False)["input_ids"]]
    length = seq_len or min(max(lengths), tokenizer.model_max_length, sources.max_seq_len(loaded) or max(lengths))
    if cut := sum(tokens > length for tokens in lengths):
        notes.append(Note("truncated", f"{cut:,} of {len(lines):,} texts were cut to {length:,} tokens."))
    return dict(tokenizer(lines, padding="max_length", truncation=True, max_length=length, return_tensors="np"))


def _process_images(files: Sequence[Path], loaded: LoadedModel) -> Tensors:
    _check_modality(loaded, ["pixel_values"], "images")
    if not importlib.util.find_spec("PIL"):
        raise Unsupported(install_advice("pillow"))
    process = _image_processor(loaded)
    # One at a time, because a folder of photos may not fit in memory at full size.
    singles = [process([_read_image(file)]) for file in files]
    if len({tuple(array.shape for array in tensors.values()) for tensors in singles}) == 1:
        return {name: np.concatenate([tensors[name] for tensors in singles]) for name in singles[0]}
    try:
        return dict(process([_read_image(file) for file in files]))  # The processor may pad them to one size.
    except (ValueError, RuntimeError):
        raise UsageError("The model's processor leaves the images in several sizes. Give images of one size.") from None


def _image_processor(loaded: LoadedModel) -> Callable[[list[Any]], Mapping[str, Any]]:
    if loaded.make_image_transform:
        transform = loaded.make_image_transform()
        return lambda images: {"input": np.stack([transform(image).numpy() for image in images])}
    processor = _load_processor("AutoImageProcessor", loaded, "images")
    return lambda images: {name: np.asarray(tensor) for name, tensor in processor(images, return_tensors="pt").items()}


def _read_image(file: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"Cannot read the image {file}: {error}.") from None


def _process_audio(files: Sequence[Path], loaded: LoadedModel) -> Tensors:
    _check_modality(loaded, ["input_features", "input_values"], "audio")
    extractor = _load_processor("AutoFeatureExtractor", loaded, "audio")
    waves = [_read_audio(file, extractor.sampling_rate) for file in files]
    # An extractor with a window, such as Whisper's 30 s, pads to that by default, and its model takes nothing else.
    padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
    return dict(extractor(waves, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding))


def _read_audio(file: Path, rate: int) -> Any:
    """Return the recording in mono, at the given samples per second."""
    require("soundfile", "soxr")
    import soundfile
    import soxr

    try:
        channels, file_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise UsageError(f"Cannot read the audio file {file}: {error}") from None
    if not len(channels):
        raise UsageError(f"The audio file {file} is empty.")
    mono = channels.mean(axis=1)
    return mono if file_rate == rate else soxr.resample(mono, file_rate, rate)


def _with_decoder_inputs(tensors: Tensors, loaded: LoadedModel, seconds: float) -> Tensors:
    """Add the tokens that the model itself generates, so that each row is judged at every step of that text.

    The samples that there was no time for are left out.
    """
    import torch

    module = loaded.module.eval()
    if not module.can_generate():
        raise UsageError("The model's decoder needs inputs, and cannot generate them. Give --inputs a file of tensors.")
    end_ids = np.ravel(module.generation_config.eos_token_id).tolist()
    deadline = time.monotonic() + seconds
    texts: list[list[int]] = []
    while len(texts) < len(tensors[module.main_input_name]) and time.monotonic() < deadline:
        rows = slice(len(texts), len(texts) + _DECODER_BATCH_SIZE)
        batch = {name: torch.tensor(array[rows], device=module.device) for name, array in tensors.items()}
        options = {"max_new_tokens": _DECODER_TOKENS, "do_sample": False, "num_beams": 1, "use_cache": True}
        for tokens in module.generate(**batch, **options, return_dict_in_generate=True).sequences.tolist():
            # Some decoders start from the end token.
            end = next((index for index, token in enumerate(tokens) if index and token in end_ids), len(tokens))
            texts.append(tokens[: min(end, _DECODER_TOKENS)])
    lengths = np.array([len(tokens) for tokens in texts])
    mask = np.arange(_DECODER_TOKENS) < lengths[:, None]
    token_ids = np.zeros(mask.shape, "int64")
    token_ids[mask] = np.concatenate(texts)
    encoder_inputs = {name: array[: len(texts)] for name, array in tensors.items()}
    return encoder_inputs | {"decoder_input_ids": token_ids, "decoder_attention_mask": mask.astype("int64")}
