from robustkit import Plugin, Stream, hookimpl


class Natural(Plugin):
    """Cross-entropy on clean images only: the non-robust baseline."""

    objective = True
    capturable = True

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        return [Stream.cross_entropy("clean")]


class AdversarialTraining(Plugin):
    """Cross-entropy on adversarial examples only (Madry et al., 2018)."""

    objective = True
    capturable = True

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        return [Stream.cross_entropy("adversarial")]
