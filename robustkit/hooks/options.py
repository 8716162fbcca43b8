"""The base class and the field types of a plugin's options."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from robustkit.config.fields import SettingsModel, resolve_if_path
from robustkit.config.runs import resolve_model_name

NameOrPath = Annotated[str, AfterValidator(resolve_if_path)]
"""A name or a path. An existing path is stored as an absolute path."""

ModelName = Annotated[str, BeforeValidator(lambda spec: resolve_model_name(str(spec)))]
"""The type of an option that names a model for `phase.open_model`."""


class Options(SettingsModel):
    """A plugin's options. Unknown keys are rejected, and the docstring under a field is its help text."""
