from torch import Tensor, nn

from robustkit import CommaSeparated, Options, Plugin, Stage, Stages, hookimpl


class ChannelGate(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.scores = nn.Conv2d(channel_count, channel_count, 1)

    def forward(self, features: Tensor) -> Tensor:
        gates: Tensor = self.scores(features.mean((2, 3), keepdim=True)).sigmoid()
        return 2 * gates * features


class ExampleOptions(Options):
    stages: CommaSeparated[str] = ("1",)
    """The stages to gate, by index or module name."""


class Example(Plugin):
    """Scales the channels of a stage's features by learned gates."""

    options: ExampleOptions

    @hookimpl
    def feature_hook(self, stages: Stages) -> dict[Stage, nn.Module]:
        return {stages[key]: ChannelGate(stages[key].channels) for key in self.options.stages}
