"""The eleven launchers of `kernels.h`, and finding them among a library's symbols."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

_SIZES = {"size", "size_out", "H", "W", "C", "H_in", "W_in", "C_in", "C_out", "K", "step"}
_REALS = {"alpha", "beta1", "beta2", "epsilon"}
_INTEGER = r"(unsigned )?(int|long|long long)"
_STREAM = "CUstream_st*"


def type_of(parameter: str) -> str:
    if parameter in _SIZES:
        return "int"
    if parameter in _REALS:
        return "float"
    return "int*" if parameter == "indices" else "float*"


@dataclass(frozen=True)
class Launcher:
    name: str
    op: str
    """Its entry in the op table."""
    parameters: Sequence[str]
    adds: bool = False
    """Whether callers zero its outputs."""
    forward: str | None = None
    """The launcher whose gradient this one is."""

    @property
    def signature(self) -> str:
        parameters = ", ".join(f"{type_of(name)} {name}" for name in self.parameters)
        return f"void {self.name}({parameters});"


def _pair(op: str, forward: str, backward: str, adds: tuple[bool, bool]) -> list[Launcher]:
    (forward_name, *forward_parameters), (name, *parameters) = forward.split(), backward.split()
    return [
        Launcher(forward_name, op, forward_parameters, adds[0]),
        Launcher(name, op, parameters, adds[1], forward_name),
    ]


_ADAM = ("weights", "grad", "m", "v", "size", "step", "alpha", "beta1", "beta2", "epsilon")
LAUNCHERS = {
    launcher.name: launcher
    for launcher in (
        *_pair(
            "relu",
            "launch_relu_forward input output size",
            "launch_relu_backward grad_output grad_input input size",
            adds=(False, False),
        ),
        *_pair(
            "max_pool2d",
            "launch_maxpool_forward input output indices H W C",
            "launch_maxpool_backward grad_output grad_input indices size_out",
            adds=(False, True),
        ),
        *_pair(
            "upsample_nearest2d",
            "launch_upsample_forward input output H W C",
            "launch_upsample_backward grad_output grad_input H_in W_in C",
            adds=(False, False),
        ),
        *_pair(
            "mse_loss",
            "launch_mse_loss output target loss size",
            "launch_mse_loss_backward output target grad_input size",
            adds=(True, False),
        ),
        *_pair(
            "conv2d",
            "launch_conv2d_naive input output weights bias H W C_in C_out K",
            "launch_conv2d_backward grad_output input weights grad_input grad_weights grad_bias "
            "H W C_in C_out K",
            adds=(False, True),
        ),
        Launcher("launch_adam_update", "adam", _ADAM),
    )
}


def launchers_of(op: str) -> list[Launcher]:
    """The forward one first."""
    return [launcher for launcher in LAUNCHERS.values() if launcher.op == op]


@dataclass(frozen=True)
class Definition:
    """A launcher as a library defines it."""

    symbol: str
    types: Sequence[str]
    """Of its parameters, without qualifiers. A last one that the contract lacks is a stream."""

    def arguments(self, values: Sequence[float]) -> list[tuple[str, float]]:
        """Each value with its name in ctypes. Integers and pointers all fill a 64-bit slot."""
        names = {"float": "c_float", "double": "c_double"}
        padded = [*values, 0][: len(self.types)]
        return [(names.get(t, "c_int64"), v) for t, v in zip(self.types, padded, strict=True)]


def _fits(launcher: Launcher, types: Sequence[str]) -> bool:
    accepted = {
        "int": _INTEGER,
        "float": "float|double",
        "int*": r"(unsigned )?int\*",
        "float*": r"float\*",
    }
    own = types[:-1] if types[-1] == _STREAM else types
    return len(own) == len(launcher.parameters) and all(
        re.fullmatch(accepted[type_of(name)], found)
        for name, found in zip(launcher.parameters, own, strict=True)
    )


def recognize(
    symbols: Iterable[tuple[str, str]],
) -> tuple[Mapping[str, Definition], Mapping[str, str]]:
    """From (symbol, demangled) pairs: the launchers, and the declarations of those that misfit.

    Of several that fit, the one outside any namespace counts, and then the one nearest to the
    contract's parameters. A tie is a misfit, since either choice might check the wrong code.
    """
    fitting: dict[str, list[tuple[tuple[bool, int, bool], str, Definition]]] = {}
    found, misfits = {}, {}
    for symbol, declaration in symbols:
        match = re.fullmatch(r"(?:\w+::)*(\w+)(?:\((.*)\))?", declaration)
        if not match or match[1] not in LAUNCHERS:
            continue
        launcher = LAUNCHERS[match[1]]
        contract = ", ".join(map(type_of, launcher.parameters))
        # extern "C" keeps no types, so the contract's must be trusted.
        written = contract if match[2] is None else match[2]
        types = re.sub(r" (const|volatile|restrict)\b", "", written).split(", ")
        if _fits(launcher, types):
            rank = (match.start(1) > 0, len(types), written != contract)
            fitting.setdefault(match[1], []).append((rank, declaration, Definition(symbol, types)))
        else:
            misfits[launcher.name] = declaration
    for name, candidates in fitting.items():
        least, _, definition = min(candidates, key=lambda each: each[0])
        best = sorted(declaration for rank, declaration, _ in candidates if rank == least)
        if len(best) == 1:
            found[name] = definition
        else:
            misfits[name] = f"more than one definition: {' and '.join(best)}"
    return found, {name: text for name, text in misfits.items() if name not in found}
