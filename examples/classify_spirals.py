"""Trains a small classifier on the matrix ops and activations alone: no module and no optimizer.

python examples/classify_spirals.py
"""

import math

import torch
from torch import Tensor

import torch_naive_ops as tno

CLASSES = 3
HIDDEN = 64
LEARNING_RATE = 1.0

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def spirals(count: int) -> tuple[Tensor, Tensor]:
    """Noisy points on interleaved spiral arms, and the arm of each."""
    labels = torch.arange(count) % CLASSES
    radius = 0.2 + 1.8 * torch.rand(count)
    angle = 2 * math.pi * labels / CLASSES + 2.5 * radius + 0.2 * torch.randn(count)
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return points.to(device), labels.to(device)


shapes = [(2, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
parameters = [(torch.randn(shape) / math.sqrt(shape[0])).to(device) for shape in shapes]


def probabilities(points: Tensor) -> Tensor:
    first_weight, first_bias, second_weight, second_bias = parameters
    hidden = tno.tanh(tno.add(tno.matmul(points, first_weight), first_bias))
    return tno.softmax(tno.add(tno.matmul(hidden, second_weight), second_bias), dim=1)


points, labels = spirals(600)
one_hot = torch.eye(CLASSES, device=device)[labels]
for _ in range(1000):
    parameters = [parameter.detach().requires_grad_() for parameter in parameters]
    loss = tno.mse_loss(probabilities(points), one_hot)
    gradients = torch.autograd.grad(loss, parameters)
    parameters = [
        tno.add(parameter, tno.mul(gradient, -LEARNING_RATE))
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]

new_points, new_labels = spirals(600)
accuracy = (probabilities(new_points).argmax(dim=1) == new_labels).float().mean().item()
print(f"Accuracy on points that it has not seen: {accuracy:.1%}")
