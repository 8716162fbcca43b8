"""Inserts the modules that plugins supply into a classifier."""

from torch import nn

from robustkit.config.schema import CODE_KEY
from robustkit.hooks.registry import PluginManager
from robustkit.models.classifier import Classifier
from robustkit.models.stages import Stages
from robustkit.runtime import user_code
from robustkit.runtime.seeding import Seeds


def attach_plugins(model: Classifier, plugins: PluginManager, seeds: Seeds) -> None:
    """Call `input_transform` and `feature_hook` of each plugin that has no modules in `model` yet, and insert them.

    Args:
        model: The classifier, which is modified in place.
        plugins: The plugins whose modules to insert.
        seeds: Seeds the initialisation of the modules.
    """
    stages = Stages(model.backbone, model.spec.image_shape, model.spec.stage_version)
    for name, options in plugins.dump_options().items():
        if name in model.spec.plugins:
            continue
        with seeds.seed_global_rng("modules", name):
            transform = plugins.call_hook(name, "input_transform", image_shape=model.spec.image_shape)
            stage_modules = plugins.call_hook(name, "feature_hook", stages=stages, num_classes=len(model.spec.classes))
        model.add_plugin_modules(
            name, options, transform if isinstance(transform, nn.Module) else None, stage_modules or {}
        )
        if name in model.spec.plugins and user_code.is_python_file(code := str(options.get(CODE_KEY))):
            model.fingerprint += user_code.hash_code(code)
