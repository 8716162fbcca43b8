"""Builds a module from the serialised graph of a `.pt2` archive, with only ATen operators and integer arithmetic."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from robustkit import UserError
from robustkit_models.exported import InputShape
from robustkit_models.program import Program, Result
from robustkit_models.pt2_archive import DTYPES, Archive, Json, UnsupportedProgramError

_SIZE_OPERATORS = {
    f"_operator.{name}": getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
}
_RESHAPES = {f"torch.ops.aten.{name}.default" for name in ("view", "reshape", "_unsafe_view")}
_LITERAL_KINDS = {f"as_{name}{suffix}" for name in ("int", "bool", "string") for suffix in ("", "s")}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_LAYOUTS = {7: torch.strided}


def _get_input_meta(archive: Archive) -> Json:
    inputs = [spec["user_input"] for spec in archive.graph_module["signature"]["input_specs"] if "user_input" in spec]
    if len(inputs) != 1:
        raise UserError(f"The exported program must have one input, the images; got {len(inputs)} inputs.")
    return archive.graph_module["graph"]["tensor_values"][inputs[0]["arg"]["as_tensor"]["name"]]  # type: ignore[no-any-return]


def get_input_shape(archive: Archive) -> InputShape:
    return [size.get("as_int") for size in _get_input_meta(archive)["sizes"]]


def get_input_dtype(archive: Archive) -> torch.dtype:
    return DTYPES[_get_input_meta(archive)["dtype"]]


def build_module(archive: Archive, *, relax_batch_size: bool = False) -> nn.Module:
    """Build the program's module, with float32 in place of the dtype of its input. It runs on any device.

    Args:
        archive: The program. The module shares its float32 tensors.
        relax_batch_size: Free the first axis of each constant target shape. The caller must verify the outputs.

    Raises:
        UnsupportedProgramError: The graph calls any other function, or has an argument of another kind.
        UserError: The program has several inputs, or was exported in training mode.
    """
    try:
        return _GraphBuilder(archive, relax_batch_size).build_module()
    except KeyError as error:
        raise UnsupportedProgramError(f"its graph refers to {error}") from error


def _find_operator(target: str, keywords: Sequence[str]) -> Callable[..., Any]:
    function = _SIZE_OPERATORS.get(target)
    if function and not keywords:
        return function  # type: ignore[no-any-return]
    name, _, overload = target.removeprefix("torch.ops.aten.").partition(".")
    function = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if target.startswith("torch.ops.aten.") and isinstance(function, torch._ops.OpOverload):
        parameters = {parameter.name for parameter in function._schema.arguments}
        if "filename" not in parameters and parameters.issuperset(keywords):  # `from_file` and `save` access files.
            return function
    raise UnsupportedProgramError(f"it calls {target}")


class _GraphBuilder:
    def __init__(self, archive: Archive, relax_batch_size: bool) -> None:
        self._archive, self._relaxes_batch_size = archive, relax_batch_size
        self._input_dtype = get_input_dtype(archive)
        self._program, self._images = Program(), Result(0)

    def build_module(self) -> nn.Module:
        graph_module = self._archive.graph_module
        inputs = list(map(self._get_input, graph_module["signature"]["input_specs"]))
        values = self._add_graph(graph_module["graph"], inputs)
        specs = graph_module["signature"]["output_specs"]
        outputs = [value for value, spec in zip(values, specs, strict=True) if "user_output" in spec]
        structure = json.loads(graph_module["module_call_graph"][0]["signature"]["out_spec"])[1]
        context = structure["context"]
        keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else ()
        if len(outputs) == 1:
            self._program.add_call(operator.getitem, outputs, 0)
        elif len(keys) == len(outputs):
            self._program.add_call(dict, list(zip(map(str, keys), outputs, strict=True)))
        else:
            self._program.add_call(tuple, outputs)
        return self._program.eval()

    def _get_input(self, spec: Json) -> Any:
        ((kind, fields),) = spec.items()
        if kind == "user_input":
            return self._images
        if kind == "constant_input":
            return self._decode_argument(fields["value"], {})
        tensor = self._archive.tensors[fields[f"{kind}_name"]]
        if tensor.dtype == self._input_dtype != torch.float32:
            return nn.Parameter(tensor.float(), requires_grad=False)
        return tensor

    def _add_graph(self, graph: Json, inputs: Sequence[Any]) -> list[Any]:
        """Append the nodes of `graph`, and return its outputs. A value is a `Result`, a literal or a stored tensor."""
        values: dict[str, Any] = {}
        for argument, value in zip(graph["inputs"], inputs, strict=True):
            self._bind_output(argument, value, values)
        for node in graph["nodes"]:
            if node["target"] == "torch.ops.aten._assert_tensor_metadata.default":  # It fixes the dtype and device.
                continue
            if node["target"] == "torch.ops.higher_order.wrap_with_set_grad_enabled":  # Attacks ignore `no_grad`.
                _, subgraph, *operands = (entry["arg"] for entry in node["inputs"])
                operand_values = [self._decode_argument(operand, values) for operand in operands]
                results = self._add_graph(subgraph["as_graph"]["graph"], operand_values)
            else:
                result = self._add_call(node, values, graph["tensor_values"])
                indices = range(len(node["outputs"]))
                results = [result] if len(indices) == 1 else [self._add_item(result, index) for index in indices]
            for argument, value in zip(node["outputs"], results, strict=True):
                self._bind_output(argument, value, values)
        return [self._decode_argument(argument, values) for argument in graph["outputs"]]

    def _add_call(self, node: Json, values: dict[str, Any], tensor_metas: Json) -> Result:
        target = node["target"]
        function = _find_operator(target, [entry["name"] for entry in node["inputs"] if entry["kind"] == 2])
        arguments = {entry["name"]: self._decode_argument(entry["arg"], values) for entry in node["inputs"]}
        if target in _RESHAPES or "input" in arguments:
            output_meta = tensor_metas[node["outputs"][0]["as_tensor"]["name"]] if node["outputs"] else {}
            if self._relaxes_batch_size and target in _RESHAPES and isinstance(arguments["self"], Result):
                shape = [-1, *(size["as_int"] for size in output_meta["sizes"][1:])]
                arguments[node["inputs"][1]["name"]] = shape
            elif len(output_meta.get("sizes", ())) == 4 and (layer := _create_layer(target, arguments)):
                return self._program.add_call(layer, arguments["input"])
        keywords = {entry["name"]: arguments.pop(entry["name"]) for entry in node["inputs"] if entry["kind"] == 2}
        return self._program.add_call(function, *arguments.values(), **keywords)

    def _add_item(self, sequence: Result, index: int) -> Result:
        return self._program.add_call(operator.getitem, sequence, index)

    def _bind_output(self, argument: Json, value: Any, values: dict[str, Any]) -> None:
        ((kind, content),) = argument.items()
        if kind == "as_tensors":
            values |= {item["name"]: self._add_item(value, index) for index, item in enumerate(content)}
        elif isinstance(content, dict):
            values[content.get("name") or content.get("as_name", "")] = value

    def _decode_argument(self, argument: Json, values: dict[str, Any]) -> Any:
        ((kind, content),) = argument.items()
        match kind:
            case _ if kind in _LITERAL_KINDS:
                return content
            case "as_none":
                return None
            case "as_float":  # Infinity and NaN are strings.
                return float(content)
            case "as_floats":
                return list(map(float, content))
            case "as_name":
                return values[content]
            case "as_tensor":
                return values[content["name"]]
            case "as_tensors":
                return [values[item["name"]] for item in content]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._decode_argument(content, values)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self._decode_argument(item, values) for item in content]
            case "as_scalar_type":
                return torch.float32 if DTYPES[content] == self._input_dtype else DTYPES[content]
            case "as_memory_format":
                return _MEMORY_FORMATS[content]
            case "as_layout":
                return _LAYOUTS[content]
            case "as_device":
                return self._program.add_call(getattr, self._images, "device")
        raise UnsupportedProgramError(f"it has an argument of the kind {kind}")


def _create_layer(target: str, arguments: dict[str, Any]) -> nn.Module | None:
    """Return the module of a convolution or a BatchNorm with stored weights, so that attacks can fold the pair."""
    weights = {key: arguments.get(key) for key in ("weight", "bias")}
    if any(isinstance(value, Result) for key, value in arguments.items() if key != "input"):
        return None
    layer: nn.Module
    if target == "torch.ops.aten.conv2d.default":
        out_channels, group_channels, *kernel_size = arguments["weight"].shape
        options = {key: arguments[key] for key in arguments.keys() & {"stride", "padding", "dilation"}}
        options = {key: (value[0], value[-1]) for key, value in options.items()}
        groups = arguments.get("groups", 1)
        # With few channels, the weights that are replaced below take no time to initialise.
        layer = nn.Conv2d(groups, groups, tuple(kernel_size), groups=groups, **options)
        layer.in_channels, layer.out_channels = group_channels * groups, out_channels
    elif target == "torch.ops.aten.batch_norm.default" and arguments["running_mean"] is not None:
        if arguments["training"]:
            raise UserError("The program was exported in training mode. Call model.eval(), and export it again.")
        layer = nn.BatchNorm2d(len(arguments["running_mean"]), arguments["eps"])
        layer.running_mean, layer.running_var = arguments["running_mean"].data, arguments["running_var"].data
    else:
        return None
    for key, value in weights.items():
        setattr(layer, key, None if value is None else nn.Parameter(value.data, requires_grad=False))
    return layer
