"""Names for stages and parameters that lead a reader back to the model."""

from __future__ import annotations

import re

from torch.fx import GraphModule, Node

_NOISE = re.compile(r"^_+|native_|_legit|_no_training|_with_indices|_default")
_ROOT = re.compile(r"^[LG]\['\w+'\]\.?")  # the variable through which Dynamo reached the model
_CONTAINERS = re.compile(r"_(?:modules|parameters|buffers)_")


def stage_name(node: Node) -> str:
    """The node's name behind that of the innermost named module, as in `q_proj.addmm_3`."""
    name = _NOISE.sub("", node.name)
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    owners = re.findall(r"\.([A-Za-z]\w*)", paths[-1]) if paths else []
    return f"{owners[-1]}.{name}" if owners and not name.startswith(owners[-1]) else name


def module_name(node: Node) -> str | None:
    """The innermost module that ran the node, as `named_modules()` has it, and its class: `layers.0.gate (Router)`."""
    if not (stack := node.meta.get("nn_module_stack")):
        return None
    path, kind = list(stack.values())[-1]
    path, kind = _ROOT.sub("", path), getattr(kind, "__name__", kind)
    return f"{path} ({kind})" if path else kind


def argument_position(node: Node) -> int | None:
    """Which argument of Dynamo's graph a node of an ATen graph is."""
    return getattr(node.meta.get("desc"), "idx", None) if node.op == "placeholder" else None


def input_names(dynamo_graph: GraphModule) -> list[str]:
    """`l_self_modules_fc_parameters_weight_` becomes `fc.weight`."""
    names = (node.name for node in dynamo_graph.graph.find_nodes(op="placeholder"))
    parts = (_CONTAINERS.split(re.sub(r"^[lg]_(kwargs_)?", "", name).strip("_")) for name in names)
    return [".".join(part for part in path[-2:] if part != "self") or "input" for path in parts]
