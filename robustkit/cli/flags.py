"""The flags that several commands share, and their conversion to settings."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from robustkit.config.shipped import DEFAULT_ATTACK

Plugins = Annotated[
    list[str] | None, Option(metavar="A,B", help="Plugins or .py files, in any order. See `robustkit plugins`.")
]
Data = Annotated[
    str | None,
    Option(
        metavar="D",
        help="digits (default), cifar10, cifar100, mnist, tiny-imagenet, hf:org/name, a directory of images or of IDX "
        "files, or a .csv, .tsv, .parquet or .npz file.",
    ),
]
Model = Annotated[
    str | None,
    Option(
        metavar="M",
        help="small_cnn, lenet, cifar_resnet18, preact_resnet18, wrn-28-10, a timm name or file.py:factory.",
    ),
]
Classes = Annotated[
    str | None,
    Option(metavar="FILE|A,B", help="The class names in output order. For `eval`, a file may also merge outputs."),
]
Pretrained = Annotated[bool, Option("--pretrained", help="Use the architecture's pretrained weights.")]
Weights = Annotated[Path | None, Option(metavar="FILE", help="Use these weights: safetensors or a PyTorch state dict.")]
Init = Annotated[Path | None, Option(metavar="RUN", help="Continue from this run's best weights.")]
Eps = Annotated[str | None, Option(metavar="8/255", help="The perturbation budget, for images in [0, 1].")]
TrainingAttack = Annotated[
    str | None, Option(metavar="NAME", help=f"The attack that generates training examples ({DEFAULT_ATTACK}).")
]
Epochs = Annotated[int | None, Option(metavar="N", help="Passes over the training images.")]
Lr = Annotated[str | None, Option(metavar="X", help="The peak learning rate.")]
ConfigFile = Annotated[Path | None, Option(metavar="FILE", help="Settings in TOML. Flags override them.")]
Recipe = Annotated[str | None, Option(metavar="NAME", help="A shipped config file. See `robustkit recipes`.")]
Norm = Annotated[str | None, Option(metavar="linf|l2|l1", help="The norm of the budget.")]
Source = Annotated[str | None, Option(metavar="MODEL", help="Generate transfer examples on this frozen model or run.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images per batch.")]
Limit = Annotated[int | None, Option(metavar="N", help="Use at most this many images.")]
Size = Annotated[int | None, Option(metavar="PX", help="Resize and centre-crop images to this size.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed of every random draw except the data split.")]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda|mps", help="The device to run on.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any other setting or plugin option, which is written PLUGIN.OPTION."),
]
Out = Annotated[Path | None, Option(metavar="DIR", help="The output directory. Defaults to a new one under runs/.")]
Force = Annotated[bool, Option("--force", help="Replace an existing output file, even if robustkit did not write it.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Import Python code that only a stored run names.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]


def collect_overrides(flags: Mapping[str, Any], assignments: list[str] | None) -> dict[str, Any]:
    """Merge named flags and `--set` into the flags layer.

    Args:
        flags: The flag values by setting name. None and False mean not passed. Repeated values are joined with commas.
        assignments: The `key=value` arguments of `--set`. A named flag takes precedence over them.

    Returns:
        The settings, with dotted keys expanded.

    Raises:
        UserError: An assignment has no `=`.
    """
    from robustkit.config import layers

    passed_flags = {  # The space distinguishes `--eps 1 --eps 5` from a decimal comma.
        key: ", ".join(value) if isinstance(value, list) else value
        for key, value in flags.items()
        if value is not False
    }
    return layers.merge_configs(
        layers.expand_dotted_keys(layers.parse_assignments(assignments or ())), layers.expand_dotted_keys(passed_flags)
    )


@contextmanager
def grant_consent(overrides: Mapping[str, Any], trust_code: bool) -> Iterator[None]:
    """Allow imports of the code that `overrides` names, as `user_code.guard_imports` does for a public function.

    Enter it before reading any stored run or config file, and stay in it while the command runs.
    """
    from robustkit.runtime import user_code

    with user_code.use_consent(user_code.Consent(trust_code=trust_code)):
        user_code.allow_code(overrides)
        yield
