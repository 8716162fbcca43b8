"""`robustkit.export`: writes a run's model to a file that loads without robustkit, and a model card."""

import importlib.util
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from robustkit.attacks.target import Target
from robustkit.builders.backbones import adapt_backbone
from robustkit.builders.model_definitions import create_backbone
from robustkit.builders.models import load, parse_export_metadata
from robustkit.config import layers
from robustkit.config.runs import Run
from robustkit.data.training_sample import create_sample_metadata
from robustkit.models.classifier import Classifier, ModelSpec
from robustkit.models.weights import copy_weights
from robustkit.reports.model_card import render_model_card
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike, encode_text
from robustkit.runtime.outputs import OutputFile, write_outputs
from robustkit.runtime.sanitizing import redact_settings
from robustkit.runtime.seeding import Seeds
from robustkit.runtime.user_code import guard_imports

_RELATIVE_TOLERANCE = 1e-4
ExportedModel = Callable[[Tensor], Tensor]


@guard_imports
def export(
    run: PathLike,
    out: PathLike,
    *,
    force: bool = False,
    trust_code: bool = False,
    **plugin_options: Mapping[str, object],
) -> Path:
    """Export the model of a run, after verifying that the exported file reproduces its logits.

    Args:
        run: The run directory.
        out: The output file, ending in `.safetensors`, `.pt2` or `.onnx`. The model card goes to `out` + `.md`.
        force: Allow replacing existing files.
        trust_code: Allow importing code that only the run refers to.
        **plugin_options: Option overrides for the plugins inside the model, by plugin name.

    Returns:
        The path of the exported model.

    Raises:
        UserError: `out` exists or has another suffix, the model is randomized or does not fit the format, or the
            exported logits differ.
    """
    path, overrides = Path(out).expanduser(), layers.expand_dotted_keys(plugin_options)
    if path.suffix not in _SERIALIZERS:
        raise UserError(f"--out must end in one of {', '.join(_SERIALIZERS)}; got {path}.")
    stored_run = Run.open(run)
    # An earlier export may be the only copy of its model, so replacing it requires `force` too.
    model_output = OutputFile(path, force, stored_run.get_weight_paths(), output_type="model", is_replaceable=False)
    card_output = OutputFile(path.with_name(f"{path.name}.md"), force, output_type="card")
    model = load(run, options=overrides).requires_grad_(False)
    with Seeds(0).seed_global_rng():
        images = torch.rand(5, *model.spec.image_shape)
    if Target(model, images, DeviceConfig(images.device)).traits.randomized:
        raise UserError(
            f"The model of {run} is randomized at test time, so an exported file cannot reproduce it. If the plugin "
            "has a deterministic mode, select it with --set PLUGIN.OPTION=VALUE, and evaluate that model again."
        )
    content, exported_model = _SERIALIZERS[path.suffix](model, images[:2])
    for batch in (images[:1], images):
        _verify_logits(model(batch), exported_model(batch))
    model_card = render_model_card(stored_run, model, path, overrides)
    write_outputs([(model_output, content), (card_output, encode_text(model_card))])
    return path


def _verify_logits(expected: Tensor, actual: Tensor) -> None:
    max_error, tolerance = (actual - expected).abs().max(), _RELATIVE_TOLERANCE * expected.abs().max().clamp_min(1)
    if not max_error <= tolerance:  # Also true for NaN.
        raise UserError(
            f"The exported logits differ from the run's by {max_error:.2g}; the tolerance is {tolerance:.2g}. "
            "No file was written."
        )


def _create_metadata(model: Classifier, spec: ModelSpec) -> dict[str, str]:
    """Describe an exported file by `spec`, and by a sample of the hashes of the images that `model` was trained on."""
    spec_fields = spec.to_json() | {"architecture": redact_settings(spec.architecture)}
    sample_metadata = create_sample_metadata(Run(model.run).record_path) if model.run else {}
    return {key: json.dumps(value) for key, value in spec_fields.items()} | sample_metadata


def _create_program_metadata(model: Classifier) -> dict[str, str]:
    """Describe a traced program, which contains the normalisation and the plugin modules, and returns all logits."""
    return _create_metadata(model, replace(model.spec, mean=(), std=(), plugins={}, single_output=""))


def _serialize_safetensors(model: Classifier, _images: Tensor) -> tuple[bytes, ExportedModel]:
    if model.spec.plugins:
        raise UserError(
            f"A .safetensors export holds only the backbone weights, and would omit the modules of "
            f"{', '.join(model.spec.plugins)}. Export to .pt2 or .onnx."
        )
    metadata = _create_metadata(model, model.spec)
    content = safetensors.torch.save(copy_weights(model.backbone), metadata | {"format": "pt"})
    stored_spec = parse_export_metadata(metadata)
    # Not the seed of `load`, so that random state that the file omits changes the logits.
    with Seeds(1).seed_global_rng():
        backbone = create_backbone(model.spec.architecture, stored_spec.image_shape, stored_spec.backbone_output_count)
    backbone = adapt_backbone(backbone, stored_spec.image_shape, [])
    backbone.load_state_dict(safetensors.torch.load(content))
    return content, Classifier(backbone, stored_spec).eval().requires_grad_(False)


def _trace_program(model: Classifier, images: Tensor) -> torch.export.ExportedProgram:
    try:
        program = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:
        raise UserError(f"torch.export cannot trace this model with a dynamic batch size: {error}") from error
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It contains the absolute path and the text of each source line.
    return program


def _serialize_pt2(model: Classifier, images: Tensor) -> tuple[bytes, ExportedModel]:
    # In memory, because torch's archive writer aborts the process when the disk is full.
    torch.export.save(
        _trace_program(model, images), buffer := io.BytesIO(), extra_files=_create_program_metadata(model)
    )
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _serialize_onnx(model: Classifier, images: Tensor) -> tuple[bytes, ExportedModel]:
    if not all(map(importlib.util.find_spec, ("onnxscript", "onnxruntime"))):
        raise UserError(
            "ONNX export requires onnxscript and onnxruntime. Install them: pip install onnxscript onnxruntime"
        )
    import onnxruntime

    traced_program = _trace_program(model, images)
    try:
        program = torch.onnx.export(
            traced_program,
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
        assert program is not None
        program.model.metadata_props.update(_create_program_metadata(model))
        content = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # The errors of torch.onnx, protobuf and onnxruntime have no other common base class.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(f"ONNX cannot represent this model: {cause}\nExport it to .pt2 instead.") from error
    return content, lambda batch: torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])


_SERIALIZERS = {".safetensors": _serialize_safetensors, ".pt2": _serialize_pt2, ".onnx": _serialize_onnx}
