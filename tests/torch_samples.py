"""Runs PyTorch's own test inputs, from `op_db` and `optim_db`, against our ops.

    python tests/torch_samples.py [cpu | cuda]

Prints how many ran and why each of the rest did not, and exits with 1 if any failed. It is a
program because importing those databases freezes torch's backend switches.
"""

import copy
import functools
import re
import sys
import warnings
from collections import Counter, defaultdict

import torch
from agreement import assert_agrees
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_naive_ops as tno
from torch_naive_ops._extension import _C
from torch_naive_ops.table import PRECISIONS

FLOORS = {each.dtype: each.floor for each in PRECISIONS.values() if each.name != "tf32"}
BACKENDS = ("naive", "auto")
REFUSALS = (RuntimeError, ValueError, TypeError, IndexError)
MOST_ELEMENTS_IN_EVERY_DTYPE = 100_000


class Excluded(Exception):
    """The input asks for something that is not ours. The argument says what."""


def exclude_if(condition, reason):
    if condition:
        raise Excluded(reason)


def add(a, b, *, alpha=1, backend):
    exclude_if(alpha != 1, "we have no alpha")
    return tno.add(a, b, backend=backend)


def softmax(input, dim, *, backend):
    return tno.nn.Softmax(dim, backend=backend)(input)


def max_pool2d(input, *, backend, **options):
    return tno.nn.MaxPool2d(**options, backend=backend)(input)


def upsample(input, *, scale_factor, backend, **_):
    return tno.upsample_nearest2d(input, scale_factor, backend=backend)


def with_whole_factors(sample):
    """None of torch's 2-D samples has whole factors, so they are rounded up."""
    exclude_if(sample.input.dim() != 4, "not a batch of 2-D images")
    size = sample.args[0] if sample.args else sample.kwargs.get("size")
    factors = torch.tensor(sample.kwargs["scale_factor"] if size is None else size).expand(2)
    if size is not None:
        factors = factors / torch.tensor(sample.input.shape[2:])
    options = {**sample.kwargs, "size": None, "scale_factor": factors.ceil().tolist()}
    return type(sample)(sample.input, kwargs=options)


# For each entry of op_db: our op's name, and a function that takes the entry's arguments.
OURS = {
    "nn.functional.conv2d": ("conv2d", tno.conv2d),
    "nn.functional.max_pool2d": ("max_pool2d", max_pool2d),
    "nn.functional.interpolate.nearest": ("upsample_nearest2d", upsample),
    "nn.functional.upsample_nearest": ("upsample_nearest2d", upsample),
    "nn.functional.mse_loss": ("mse_loss", tno.mse_loss),
    "nn.functional.relu": ("relu", tno.relu),
    "nn.functional.leaky_relu": ("leaky_relu", tno.leaky_relu),
    "softmax": ("softmax", softmax),
    "add": ("add", add),
    "mT": ("transpose", tno.transpose),
    **{
        name: (name, getattr(tno, name)) for name in ("tanh", "sigmoid", "mul", "reciprocal", "abs")
    },
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), ("matmul", tno.matmul)),
}


def moved(tensor, device):
    """A copy with the same strides and offset. Drawn on the CPU, inputs are alike everywhere."""
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    storage = tensor.detach().as_strided((length,), (1,), 0).to(device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def arguments_of(sample, prepare):
    return tree_map_only(torch.Tensor, prepare, ((sample.input, *sample.args), sample.kwargs))


def results_of(function, sample, prepare):
    """The outputs, then the gradient of each tensor, on the CPU."""
    args, kwargs = arguments_of(sample, lambda tensor: prepare(tensor).requires_grad_())
    outputs = tree_leaves(function(*args, **kwargs))
    generator = torch.Generator().manual_seed(0)
    upstream = torch.randint(1, 5, outputs[0].shape, generator=generator).to(outputs[0])
    leaves = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    gradients = torch.autograd.grad(outputs[0], leaves, upstream)
    return [result.detach().cpu() for result in (*outputs, *gradients)]


def check_sample(info, sample, dtype, device):
    exclude_if(not isinstance(sample.input, torch.Tensor), "the first argument is a number")
    exclude_if(
        sample.input.numel() > MOST_ELEMENTS_IN_EVERY_DTYPE and dtype != torch.float32,
        "large, so run in float32 alone",
    )
    _, function = OURS[info.full_name]
    if function is upsample:
        sample = with_whole_factors(sample)
    if function is max_pool2d:
        refusal = refusal_of(tno.nn.MaxPool2d, **sample.kwargs)
        exclude_if(refusal, "overlap, gaps, padding, dilation or ceil_mode, which we refuse")
    on_device = functools.partial(moved, device=device)
    ours = [
        results_of(functools.partial(function, backend=backend), sample, on_device)
        for backend in BACKENDS
    ]
    torchs = results_of(info.op, sample, torch.Tensor.detach)
    in_float64 = results_of(info.op, sample, lambda tensor: tensor.detach().double())
    for results in ours:
        for actual, theirs, truth in zip(results, torchs, in_float64, strict=True):
            if actual.is_floating_point():
                assert_agrees(actual, theirs, truth, FLOORS[dtype])
            else:
                assert torch.equal(actual, theirs), "the indices differ"


def refusal_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (*REFUSALS, Warning) as error:
        return error
    return None


def check_error_input(info, sample, device):
    name, function = OURS[info.full_name]
    args, kwargs = arguments_of(sample, functools.partial(moved, device=device))
    for backend in BACKENDS:
        error = refusal_of(function, *args, **kwargs, backend=backend)
        names_the_op = re.search(name.replace("_", "_?"), str(error), re.IGNORECASE)
        assert names_the_op, f"expected our refusal, got {error!r}"


def check_optimizer_input(info, options, dtype, device):
    """Five steps beside torch's optimizer in float64, each from the same parameters."""
    as_numbers = tree_map_only(torch.Tensor, torch.Tensor.item, options) | {"capturable": False}
    for backend in BACKENDS:
        params = [torch.zeros(shape, dtype=dtype, device=device) for shape in ((3, 50), (7,), ())]
        twins = [torch.zeros(param.shape, dtype=torch.float64) for param in params]
        ours = our_optimizer(info)(params, **copy.deepcopy(options), backend=backend)
        theirs = info.optim_cls(twins, **as_numbers)
        for _ in range(5):
            for param, twin in zip(params, twins, strict=True):
                # As small as a step, so that rounding the parameter cannot hide one.
                twin.copy_(param.copy_(torch.randn(param.shape) * ours.defaults["lr"]))
                param.grad = torch.randn(param.shape).to(param)
                twin.grad = param.grad.to(twin)
            ours.step()
            theirs.step()
            actual, truth = (torch.cat([t.flatten() for t in each]) for each in (params, twins))
            error = (actual.to(truth) - truth).norm() / truth.norm()
            assert error <= FLOORS[dtype], f"relative error {error:.2e}"


def our_optimizer(info):
    return getattr(tno.optim, info.optim_cls.__name__)


def check_optimizer_error(info, case, device):
    given = case.optimizer_error_input
    exclude_if(given.kwargs.get("differentiable"), "differentiable=True is always refused")
    params = [torch.zeros(1, device=device)] if given.params is None else given.params
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        error = refusal_of(our_optimizer(info), params, **given.kwargs)
    assert isinstance(error, case.error_type), f"got {error!r}"
    assert re.search(case.error_regex, str(error)), f"got {error!r}"


def cases(device):
    """Yields (entry, kind, description, check) for every input."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_optimizers import optim_db

    infos = {info.full_name: info for info in op_db}
    for name in OURS:
        info = infos[name]
        for dtype in FLOORS:
            for sample in info.reference_inputs("cpu", dtype):
                check = functools.partial(check_sample, info, sample, dtype, device)
                yield name, "samples", sample.summary, check
        for case in info.error_inputs("cpu") if info.error_inputs_func else ():
            check = functools.partial(check_error_input, info, case.sample_input, device)
            yield name, "error inputs", case.sample_input.summary, check

    for info in optim_db:
        if info.optim_cls not in (torch.optim.Adam, torch.optim.AdamW):
            continue
        name = info.optim_cls.__name__
        for dtype in FLOORS:
            # torch keeps its tensor and capturable options for CUDA; ours take them anywhere.
            for given in info.optim_inputs_func(device="cuda", dtype=dtype):
                check = functools.partial(check_optimizer_input, info, given.kwargs, dtype, device)
                yield name, "samples", f"{given.desc}, {dtype}".format, check
        for case in info.optim_error_inputs_func(device=device, dtype=torch.float32):
            check = functools.partial(check_optimizer_error, info, case, device)
            yield name, "error inputs", case.optimizer_error_input.desc.format, check


def main(device="cpu"):
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    _C.poison_allocations(True)
    warnings.simplefilter("ignore", UserWarning)
    ran, excluded, failures = defaultdict(Counter), defaultdict(Counter), []
    for name, kind, describe, check in cases(device):
        try:
            check()
        except Excluded as reason:
            excluded[name][f"{kind} excluded: {reason}"] += 1
            continue
        except (AssertionError, *REFUSALS) as error:
            failures.append(f"FAILED {name}: {describe()}\n{error}")
        ran[name][kind] += 1

    def counts(counter):
        return f"{counter['samples']} samples and {counter['error inputs']} error inputs ran"

    for name in dict.fromkeys([*OURS, "Adam", "AdamW"]):
        print(f"{name}: {counts(ran[name])}")
        for reason, count in excluded[name].items():
            print(f"    {count} {reason}")
        if not ran[name]["samples"]:
            failures.append(f"FAILED {name}: no sample ran")
    left_out = sum(counter.total() for counter in excluded.values())
    total = counts(sum(ran.values(), Counter()))
    print(*failures, f"On {device} {total}, {len(failures)} failed, {left_out} excluded.", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
