"""The processes that `run.py` starts. One surveys the calls, and the others run them."""

import json
import re
import sys
import warnings
from pathlib import Path

import torch
from calls import OpCall, all_calls, unfilled
from torch.profiler import ProfilerActivity, profile

from torch_naive_ops._extension import _C
from torch_naive_ops.checking import kernel_log

MARKER = "spin_kernel"  # What torch.cuda._sleep launches.
# Initcheck misses stores through a tensor map (its release notes, "Known Limitations"), and would
# report whatever reads them. In calls to these families of kernels, memory starts as NaN instead.
TENSOR_MAP_WRITERS = {"wide", "tiles"}


def kernels_in_extension():
    """The host code registers each kernel under its mangled name. Only functions are of use."""
    symbols = re.findall(rb"(?<=\0)_ZN3tno\w+", Path(_C.__file__).read_bytes())
    names = {torch._C._demangle(symbol.decode()) for symbol in symbols}
    return sorted(name for name in names if name.endswith(")"))


def survey(calls):
    """Finds which kernels each call launches. The profiler cannot run beside the sanitizer."""
    if not torch.cuda.is_available():
        return {"refusal": "no GPU was found"}
    kernels = kernels_in_extension()
    if not kernels:
        return {"refusal": "torch_naive_ops was built without CUDA"}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for call in calls:
            torch.cuda._sleep(0)
            try:
                call(unfilled)
            except RuntimeError as error:
                return {"refusal": f"{call} failed: {error}"}
        torch.cuda.synchronize()
    numbers = {name: number for number, name in enumerate(kernels)}
    launches = []
    events = profiler.profiler.kineto_results.events()
    for event in sorted(events, key=lambda event: event.correlation_id()):
        name = event.name()
        if MARKER in name:
            launches.append([])
        elif name in numbers:
            launches[-1].append(numbers[name])
    if len(launches) != len(calls):
        return {"refusal": f"the profiler saw {len(launches)} of {len(calls)} calls"}
    described = [[str(call), call.cost, call.always_runs] for call in calls]
    return {"kernels": kernels, "launches": launches, "calls": described}


def host_copies(results):
    """Initcheck reports any byte of these that nothing wrote."""
    for result in filter(torch.is_tensor, results):
        yield torch.empty(0, dtype=result.dtype).set_(result.untyped_storage().cpu())


def may_store_through_tensor_map(call, families):
    """The portable family hands some 1x1 layers to matmul's tiles."""
    weight = call.sample.shapes.get("weight", ()) if isinstance(call, OpCall) else ()
    return bool(families & TENSOR_MAP_WRITERS) or ("portable" in families and weight[2:] == (1, 1))


def run_for_initcheck(call):
    _C.poison_allocations(True)
    with kernel_log() as families:
        results = call()
    _C.poison_allocations(False)
    if not may_store_through_tensor_map(call, families):
        list(host_copies(call()))
    elif any(values.isnan().any() for values in host_copies(results)):
        print("========= A result holds the NaN that memory started as")


def serve(calls, tool):
    """Runs each call whose number arrives."""
    for line in sys.stdin:
        call = calls[int(line)]
        run_for_initcheck(call) if tool == "initcheck" else call()
        torch.cuda.synchronize()
        print("done", flush=True)


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)
    _C.use_conv_estimates(False)  # They would keep small calls from some of the kernels.
    if sys.argv[1] == "survey":
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        print(json.dumps(survey(all_calls())))
    else:
        torch.optim.SGD([torch.zeros(1)])  # The first optimizer's imports, while the survey runs.
        serve(all_calls(), tool=sys.argv[1])
