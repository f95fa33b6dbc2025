"""A small autoencoder with a block of each kind, and the loop that trains it."""

import torch
from conversion_checks import conv
from torch import nn

import torch_naive_ops as tno


def small_autoencoder(device, dtype=torch.float32):
    """The same weights on every call."""
    torch.manual_seed(0)
    layers = [conv(3, 16), nn.ReLU(), nn.MaxPool2d(2), conv(16, 8), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Upsample(scale_factor=2), conv(8, 8), nn.ReLU()]
    layers += [nn.Upsample(scale_factor=2), conv(8, 3)]
    return nn.Sequential(*layers).to(device, dtype)


def converted_autoencoder(device, dtype=torch.float32):
    return tno.convert(small_autoencoder(device, dtype), fallback=False)


def images(device, batch=4, height=8, width=12, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(batch, 3, height, width, generator=generator).to(device)


def loss_and_gradients(model, batch):
    loss = tno.mse_loss(model(batch), batch)
    return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))


def train(model, optimizer, batches, steps):
    """Each step follows the mean gradient of all the batches."""
    for _ in range(steps):
        optimizer.zero_grad()
        for batch in batches:
            (tno.mse_loss(model(batch), batch) / len(batches)).backward()
        optimizer.step()
