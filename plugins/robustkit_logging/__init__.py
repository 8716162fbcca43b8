"""Plugins that export training metrics to external tools."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustkit import Plugin, UserError, hookimpl


class TensorBoard(Plugin):
    """Writes per-epoch losses and accuracies to the run's `tensorboard` directory."""

    capturable = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not importlib.util.find_spec("tensorboard"):
            raise UserError(
                "The plugin 'tensorboard' requires the tensorboard package. Install it: pip install tensorboard"
            )

    @hookimpl
    def on_event(self, event: Mapping[str, Any], run: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if event["event"] == "epoch":
            scalars = {f"loss/{stream}": loss for stream, loss in event["losses"].items()} | {"lr": event["lr"]}
            scalars |= {
                f"validation/{metric}": event[f"validation_{metric}_accuracy"] for metric in ("clean", "robust")
            }
        else:
            scalars = {f"test/{metric}": event[f"{metric}_accuracy"] for metric in ("clean", "robust")}
        subdirectory = f"phase {event['phase']}" if "phase" in event else "test"
        with SummaryWriter(run / "tensorboard" / subdirectory) as writer:
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, event.get("epoch", 0))
