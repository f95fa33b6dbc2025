"""What the tests of `convert` and of the torch.compile backend share."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


def conv(inputs=8, outputs=8, **options):
    return nn.Conv2d(inputs, outputs, **{"kernel_size": 3, "padding": 1, **options})


def run_with_gradients(model, parameters, input):
    """The outputs, then the gradients of the input and of each trainable parameter."""
    input = input.detach().requires_grad_()
    outputs = tree_leaves(model(input.clone()))
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (output * torch.randn(output.shape, generator=generator).to(output)).sum()
        for output in outputs
    )
    wanted = [input, *(parameter for parameter in parameters if parameter.requires_grad)]
    return outputs, torch.autograd.grad(loss, wanted, allow_unused=True)


def assert_same_behaviour(ours, our_parameters, theirs, input):
    """Values, dtypes and gradients agree, and the outputs have torch's strides."""
    outputs, gradients = run_with_gradients(ours, our_parameters, input)
    expected, expected_gradients = run_with_gradients(theirs, theirs.parameters(), input)
    torch.testing.assert_close(outputs, expected, check_stride=True)
    torch.testing.assert_close(gradients, expected_gradients)
