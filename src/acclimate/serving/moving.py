"""A traced program names the device that it was traced on. Here it is made to follow its input instead."""

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind

aten = torch.ops.aten


def free_of_device(program: torch.export.ExportedProgram) -> None:
    """Remove the program's fixed devices in place, so that `.to` moves all of it, not only parameters and buffers."""
    graph = program.graph
    inputs = graph.find_nodes(op="placeholder")
    kinds = {spec.arg.name: spec.kind for spec in program.graph_signature.input_specs}
    image = next(node for node in inputs if kinds[node.name] == InputKind.USER_INPUT)
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif kinds.get(node.name) == InputKind.CONSTANT_TENSOR:
            _send_after(node, image, inputs[-1])
        elif node.target is aten.to.device:
            node.target = aten.to.dtype
            node.args = (node.args[0], *node.args[2:])
        elif "device" in node.kwargs and node.args and _is_tensor(node.args[0]):  # such as zeros_like
            node.kwargs = {name: value for name, value in node.kwargs.items() if name != "device"}
        elif "device" in node.kwargs:  # such as arange
            _send_after(node, image, node)
    program.graph_module.recompile()


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), Tensor)


def _send_after(node: fx.Node, image: fx.Node, place: fx.Node) -> None:
    """Give the node's users a copy on the image's device, made just after `place`. Scalars need no copy."""
    value = node.meta["val"]
    users = list(node.users)
    if not value.ndim:
        return
    with node.graph.inserting_before(place.next):
        there = node.graph.call_function(aten.new_empty.default, (image, [0]), {"dtype": value.dtype})
        sent = node.graph.call_function(aten.to.other, (node, there))
    there.meta["val"] = value.new_empty(0)
    sent.meta["val"] = value
    for user in users:
        user.replace_input_with(node, sent)
