"""The ways to run a network that the whole-model benchmark compares."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from models import fold_upsamples
from torch import Tensor, nn
from torch.nn import functional

import torch_naive_ops as tno
from torch_naive_ops.training.autoencoder import LEARNING_RATE


def fused_adam(parameters: Iterable[Tensor], lr: float) -> torch.optim.Adam:
    parameters = list(parameters)
    return torch.optim.Adam(parameters, lr, fused=True, capturable=parameters[0].is_cuda)


class Contender(NamedTuple):
    meaning: str
    adam: Callable[..., torch.optim.Optimizer] = fused_adam
    channels_last: bool = False  # Of the weights. The images always arrive as NCHW.
    compiler: str | None = None
    folded: bool = False
    converted: bool = False

    @property
    def ours(self) -> bool:
        return self.adam is tno.optim.Adam

    @property
    def capturable(self) -> bool:
        return self.adam is not torch.optim.Adam


CONTENDERS = {
    "plain": Contender("eager torch with its default Adam", torch.optim.Adam),
    "eager": Contender("eager torch with fused Adam"),
    "eager-cl": Contender("the same in channels_last", channels_last=True),
    "compile": Contender("torch.compile", channels_last=True, compiler="inductor"),
    "folded": Contender(
        "torch.compile, with the autoencoder's upsamples folded by hand",
        channels_last=True,
        compiler="inductor",
        folded=True,
    ),
    "convert": Contender("tno.convert", tno.optim.Adam, converted=True),
    "convert-cl": Contender(
        "tno.convert in channels_last", tno.optim.Adam, channels_last=True, converted=True
    ),
    "naive_ops": Contender("our torch.compile backend", tno.optim.Adam, compiler="naive_ops"),
}


class Runner:
    """One contender's training or inference step. It takes `model` for its own."""

    def __init__(
        self, contender: Contender, model: nn.Module, training: bool, bfloat16: bool, fallback: bool
    ) -> None:
        if contender.folded:
            model = fold_upsamples(model)
        if contender.channels_last:
            model.to(memory_format=torch.channels_last)
        if contender.converted:
            tno.convert(model, fallback=fallback)
        self.model = model.train(training)
        self.optimizer = contender.adam(model.parameters(), LEARNING_RATE) if training else None
        device = next(model.parameters()).device.type
        self._autocast = functools.partial(torch.autocast, device, torch.bfloat16, bfloat16)
        mse_loss = tno.mse_loss if contender.converted else functional.mse_loss

        def forward(images: Tensor, target: Tensor) -> Tensor:
            output = model(images)
            if not training:
                return output
            loss = mse_loss if target.is_floating_point() else functional.cross_entropy
            return loss(output, target)

        options = {"fallback": fallback} if contender.compiler == "naive_ops" else None
        self._forward = forward
        if contender.compiler is not None:
            self._forward = torch.compile(
                forward, backend=contender.compiler, options=options, fullgraph=True, dynamic=False
            )

    def step(self, images: Tensor, target: Tensor) -> Tensor:
        if self.optimizer is None:
            with torch.no_grad(), self._autocast():
                return self._forward(images, target)
        self.optimizer.zero_grad()
        with self._autocast():
            loss = self._forward(images, target)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def first_result(self, images: Tensor, target: Tensor) -> Tensor:
        """Takes a step, and returns what can be compared: the output, or all the gradients."""
        output = self.step(images, target)
        if self.optimizer is None:
            return output.float()
        return torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])

    def peak_bytes(self, images: Tensor, target: Tensor) -> int:
        """As if this were alone on the GPU with its batch, its weights and Adam's state."""
        self.model.zero_grad()
        held = [images, target, *self.model.state_dict().values()]
        for state in self.optimizer.state.values() if self.optimizer else ():
            held += state.values()
        resting = sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step(images, target)
        return torch.cuda.max_memory_allocated() - before + resting
