from typing import Annotated

from pydantic import Field
from torch import Tensor

from robustkit import ModelName, Options, Phase, Plugin, Step, Stream, View, hookimpl
from robustkit_training.divergence import add_initial_noise, kl


class AdaAdOptions(Options):
    teacher: ModelName
    """A robust model for the same classes: a run, a pretrained timm name or `file.py:factory`."""
    alpha: Annotated[float, Field(ge=0, le=1)] = 1.0
    """α, the weight of the loss on adversarial images. The loss on clean images has weight 1 − α."""
    mean_over_classes: bool = False
    """Divide the loss by the number of classes, as the authors' CIFAR-10 code does."""


class AdaAd(Plugin):
    """Distils a robust teacher t on inputs that maximise its divergence from the student (Huang et al., 2023)."""

    options: AdaAdOptions
    objective = True
    capturable = True

    @hookimpl
    def start_phase(self, phase: Phase) -> None:
        self._teacher = phase.open_model(self.options.teacher)

    @hookimpl
    def input_transform(self) -> list[View]:
        def generate_examples(step: Step) -> Tensor:
            with self._teacher.freeze_model() as teacher:
                # The gradient passes through both models.
                return step.attack(
                    step.clean, lambda images, logits: kl(teacher(images), logits), add_initial_noise(step.clean)
                )

        return [View("adversarial", generate_examples, at_inference=True, sets_attack_loss=True)]

    @hookimpl
    def loss_stream(self) -> list[Stream]:
        """Return the streams of α·KL(t(x′)‖p(x′)) + (1 − α)·KL(t(x)‖p(x))."""
        weights = {"adversarial": self.options.alpha, "clean": 1 - self.options.alpha}
        return [self._create_distillation_stream(view, weight) for view, weight in weights.items() if weight]

    def _create_distillation_stream(self, view: str, weight: float) -> Stream:
        def compute_loss(step: Step, logits: Tensor) -> Tensor:
            with self._teacher.freeze_model() as teacher:
                teacher_logits = teacher.compute_mean_logits(step.view(view))
            return kl(teacher_logits, logits).mean() / (logits.shape[1] if self.options.mean_over_classes else 1)

        return Stream(f"adaad_{view}", (view,), compute_loss, weight)
