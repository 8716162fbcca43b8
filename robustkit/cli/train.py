"""`robustkit train`."""

from typing import Annotated

from typer import Option

from robustkit.cli import flags, output


def run_command(
    plugins: flags.Plugins = None,
    data: flags.Data = None,
    classes: flags.Classes = None,
    model: flags.Model = None,
    pretrained: flags.Pretrained = False,
    weights: flags.Weights = None,
    init: flags.Init = None,
    eps: flags.Eps = None,
    norm: flags.Norm = None,
    attack: flags.TrainingAttack = None,
    source: flags.Source = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    lr: flags.Lr = None,
    limit: flags.Limit = None,
    size: flags.Size = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    config: flags.ConfigFile = None,
    recipe: flags.Recipe = None,
    assignments: flags.Assignments = None,
    out: flags.Out = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Train a classifier, then evaluate it on the test split. Defaults depend on the data and the model."""
    arguments = dict(locals())
    from robustkit.builders.keywords import select_settings
    from robustkit.config.schema import TrainConfig
    from robustkit.training.request import describes_training, find_resumed_run, resolve_train_config

    overrides = flags.collect_overrides(select_settings(arguments, TrainConfig), assignments)
    with flags.grant_consent(overrides, trust_code), output.redirect_stdout_to_stderr():
        resumed_run = find_resumed_run(out, resume, describes_training(overrides, config, recipe))
        train_config = resolve_train_config(overrides, config, recipe, resumed_run)

        from robustkit.training.pipeline import run_training  # Imports torch, so it follows validation.

        training_result = run_training(
            train_config, output_directory=out, resumed_run=resumed_run, trust_code=trust_code
        )
    if not training_result.is_rank_zero:
        return
    if as_json:
        output.print_json(training_result.to_json())
        return
    if training_result.evaluation:
        output.print_evaluation(training_result.evaluation)
    print(f"saved in         {training_result.run}")
