"""Trains the autoencoder twice from one start and on the same batches: on our ops and on torch."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .. import functional, optim
from ..conversion import convert
from ..launchers import Kernels
from .autoencoder import LEARNING_RATE, autoencoder


@dataclass
class Trainer:
    """A model in a plain training loop, with the losses and times that it has seen."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_function: Callable[[Tensor, Tensor], Tensor]
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)  # The mean of each call of train().

    def step(self, batch: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss_function(self.model(batch), batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def train(self, batches: Tensor) -> None:
        """Takes a step on each batch, and waits for the GPU only before and after them all."""
        if batches.is_cuda:
            torch.cuda.synchronize(batches.device)
        start = time.perf_counter()
        self.losses += torch.stack([self.step(batch) for batch in batches]).tolist()
        self.step_seconds.append((time.perf_counter() - start) / len(batches))


def _start(seed: int, device: torch.device) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return autoencoder().to(device)


class _OnLaunchers(nn.Sequential):
    """The autoencoder's layers, and so its state_dict, run by a user's launchers."""

    kernels: Kernels

    def forward(self, images: Tensor) -> Tensor:
        kernels, values = self.kernels, images.contiguous(memory_format=torch.channels_last)
        plain_ops: dict[type, Callable[[Tensor], Tensor]] = {
            nn.ReLU: kernels.relu,
            nn.MaxPool2d: kernels.max_pool2d,
            nn.Upsample: kernels.upsample_nearest2d,
        }
        for layer in self:
            if isinstance(layer, nn.Conv2d):
                values = kernels.conv2d(values, layer.weight, layer.bias, padding=layer.padding)
            else:
                values = plain_ops[type(layer)](values)
        return values


def our_trainer(seed: int, device: torch.device, kernels: Kernels | None = None) -> Trainer:
    if kernels:
        layers = _OnLaunchers(*_start(seed, device).children())
        layers.kernels = kernels
        return Trainer(layers, kernels.Adam(layers.parameters(), LEARNING_RATE), kernels.mse_loss)
    model = convert(_start(seed, device), fallback=False)
    return Trainer(model, optim.Adam(model.parameters(), LEARNING_RATE), functional.mse_loss)


def torch_trainer(seed: int, device: torch.device) -> Trainer:
    model = _start(seed, device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    return Trainer(model, optimizer, nn.functional.mse_loss)


def to_unit_range(images: Tensor) -> Tensor:
    return images.float() / 255


def random_batches(
    images: Tensor, steps: int, batch_size: int, seed: int, at_once: int
) -> Iterator[Tensor]:
    """Yields `at_once` batches at a time, drawn with replacement so that any count will do."""
    generator = torch.Generator().manual_seed(seed)
    for first in range(0, steps, at_once):
        shape = (min(at_once, steps - first), batch_size)
        picks = torch.randint(len(images), shape, generator=generator)
        yield to_unit_range(images[picks.to(images.device)])
