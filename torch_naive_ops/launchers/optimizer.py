"""Adam on a user's `launch_adam_update`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .functions import dense
from .library import Library

_UNSUPPORTED = ("weight_decay", "amsgrad", "maximize", "differentiable")


class LauncherAdam(torch.optim.Adam):
    """torch's arguments and `state_dict`, with another step."""

    def __init__(
        self,
        library: Library,
        check: Callable[[Tensor], None],
        params: Iterable[Any],
        **options: Any,
    ) -> None:
        """`check` raises for a parameter that the launcher cannot take."""
        super().__init__(params, **options)
        self._library, self._check_parameter = library, check
        self._check_groups()

    def _check_groups(self) -> None:
        for group in self.param_groups:
            for option in _UNSUPPORTED:
                if group[option]:
                    raise ValueError(
                        f"Adam: for a loaded launcher, expected no {option}, got {group[option]}"
                    )
            for parameter in group["params"]:
                self._check_parameter(parameter)

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device="cpu")
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in range(2))
        state["step"] += 1
        updated = (parameter, state["exp_avg"], state["exp_avg_sq"])
        weights, m, v = copies = [dense(each) for each in updated]
        settings = map(float, (group["lr"], *group["betas"], group["eps"]))
        counts = (parameter.numel(), int(state["step"]))
        self._library.launch(
            "launch_adam_update", weights, dense(gradient), m, v, *counts, *settings
        )
        for tensor, copy in zip(updated, copies, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)
        torch.autograd.graph.increment_version(parameter)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._check_groups()
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter.numel():
                        self._update(parameter, parameter.grad, group)
        return loss
