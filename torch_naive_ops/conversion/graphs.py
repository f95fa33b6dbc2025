"""Replaces the layers in a traced graph with our ops."""

import torch
from torch.fx import Graph, GraphModule, Node

from .fusion import Block, call_for
from .graph_layout import choose_layouts
from .layers import Activation, Conv, Layer, Pool, Upsample
from .planning import Situation, plan
from .tracing import Traced, example, read

# These change the example that an earlier node holds, which then no longer describes that node.
_RESHAPING_IN_PLACE = {
    "as_strided_",
    "detach_",
    "requires_grad_",
    "resize_",
    "resize_as_",
    "set_",
    "squeeze_",
    "swapaxes_",
    "swapdims_",
    "t_",
    "transpose_",
    "unsqueeze_",
}


def rewrite(graph_module: GraphModule, backend: str, fallback: bool) -> None:
    graph = graph_module.graph
    # Other nested graphs are left alone: the branches of torch.cond must agree in every stride.
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    for region in graph.find_nodes(op="call_function", target=checkpoint):
        rewrite(getattr(graph_module, region.args[0].target), backend, fallback)
    if any(node.op == "call_method" and node.target in _RESHAPING_IN_PLACE for node in graph.nodes):
        return
    replacements: dict[Node, tuple[list[Traced], Block | Layer]] = {}
    our_results: set[Node] = set()
    for chain in _chains(graph):
        situation = _situation(chain, backend, fallback)
        for step in plan([traced.layer for traced in chain], situation):
            members = chain[step.start : step.stop]
            # Inductor does these for free while it computes their input.
            rides_along = isinstance(step.work, Activation | Pool) and (
                members[0].input not in our_results
            )
            if step.work is not None and not (rides_along and situation.weighs_speed()):
                replacements[_anchor(members).node] = members, step.work
                our_results.add(members[-1].node)
    # Last first, so that every node that a replacement reads is still in the graph.
    anchors = [node for node in reversed(graph.nodes) if node in replacements]
    ours = {_replace(*replacements[node], backend): replacements[node] for node in anchors}
    choose_layouts(graph, ours.keys())
    for node, (members, work) in ours.items():
        if isinstance(work, Block) and members[-1].result().requires_grad:
            _shield(node, members, work)
    graph.lint()
    graph_module.recompile()


def _chains(graph: Graph) -> list[list[Traced]]:
    """Runs of layers, with one convolution at most, whose intermediates nothing else reads."""
    chains: dict[Node, list[Traced]] = {}  # By last node, and so in the order that they end.
    for traced in filter(None, map(read, graph.nodes)):
        joins = traced.input in chains and _can_join(chains[traced.input][-1], traced)
        chains[traced.node] = [*(chains.pop(traced.input) if joins else ()), traced]
    return list(chains.values())


def _can_join(before: Traced, after: Traced) -> bool:
    if len(before.node.users) > 1 or before.node in after.parameters:
        return False
    if not isinstance(before.layer, Upsample):
        no_grad_begins = before.result().requires_grad and not after.result().requires_grad
        return isinstance(after.layer, Activation | Pool) and not no_grad_begins
    # Fusing delays the upsample, so nothing may change its input or torch's modes meanwhile.
    following = before.node.next
    while following.op in ("placeholder", "get_attr"):
        following = following.next
    return isinstance(after.layer, Conv) and following is after.node


def _anchor(members: list[Traced]) -> Traced:
    """Where our op goes: a convolution must keep its place, in or out of an autocast region."""
    return next((traced for traced in members if traced.parameters), members[0])


def _situation(chain: list[Traced], backend: str, fallback: bool) -> Situation:
    input = chain[0].input.meta["example_value"]
    size = tuple(input.shape[-2:]) if input.dim() > 2 else (0, 0)
    dtype = _anchor(chain).result().dtype
    # Whatever the layout is now, Inductor will write channels_last for us.
    return Situation(backend, fallback, input.device, dtype, input.dim(), size, channels_last=True)


def _shield(node: Node, members: list[Traced], block: Block) -> None:
    """Copies what only our backward pass reads, if the graph overwrites it.

    The copies only get autograd through its trace: Inductor drops them.
    """
    graph = node.graph
    input = example(members[0].input)
    if block.upsample and input is not None and input._version > 0:
        with graph.inserting_before(node):
            node.update_arg(0, graph.call_method("clone", (node.args[0],)))
    if block.saves_a_result_that_torch_does_not() and members[-1].result()._version > 0:
        with graph.inserting_after(node):
            copy = graph.call_method("clone", (node,))
        node.replace_all_uses_with(copy, lambda user: user is not copy)


def _replace(members: list[Traced], work: Block | Layer, backend: str) -> Node:
    anchor, last = _anchor(members), members[-1].node
    graph = last.graph
    call = call_for(work, backend, None)
    with graph.inserting_before(anchor.node):
        arguments = (members[0].input, *anchor.parameters, *call.args)
        node = graph.call_function(call.op, arguments, call.kwargs)
    node.meta.update(last.meta)
    last.replace_all_uses_with(node)
    for traced in reversed(members):
        graph.erase_node(traced.node)
    return node
