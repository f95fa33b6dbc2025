"""The files that `train` writes. Each replaces its predecessor only once it is whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

from ..commands import UsageError

CHECKPOINT = "autoencoder.pt"
PICTURE = "reconstructions.png"
CURVES = "loss.png"
MAGNIFICATION = 4


def prepare_folder(folder: Path) -> None:
    """Fails now, not after the training, if nothing can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from error


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise UsageError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_checkpoint(model: nn.Module, path: Path) -> None:
    """A plain state_dict on the CPU, which loads without this package."""
    with _replacing(path) as file:
        torch.save({name: value.cpu() for name, value in model.state_dict().items()}, file)


def write_picture(originals: Tensor, reconstructions: Tensor, path: Path) -> None:
    """Two rows of images in [0, 1]: the originals above their reconstructions."""
    rows = [torch.cat(images.unbind(), dim=2) for images in (originals, reconstructions)]
    pixels = torch.cat(rows, dim=1).clamp(0, 1).mul(255).round().byte().permute(1, 2, 0)
    picture = Image.fromarray(pixels.cpu().numpy())
    size = (picture.width * MAGNIFICATION, picture.height * MAGNIFICATION)
    with _replacing(path) as file:
        picture.resize(size, Image.Resampling.NEAREST).save(file, "PNG")


def write_curves(losses: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in losses.items():
        axes.semilogy(range(1, len(curve) + 1), curve, label=name, linewidth=1, alpha=0.7)
    axes.set(xlabel="step", ylabel="mean squared error")
    axes.legend()
    with _replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
