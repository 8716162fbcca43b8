"""Compare FSR's loss with a float64 transcription of its equations."""

import torch

from tests.plugins.comparisons import UpdateComparison, Y
from tests.references import compute_cross_entropy


def test_fsr_loss_matches_equation(monkeypatch):
    comparison = UpdateComparison("at,fsr")
    noise = torch.rand(8, 96, 2, 2)
    (x,), (unit,) = comparison.get_views("adversarial"), comparison.reference_model.get_plugin_modules("fsr")
    monkeypatch.setattr(torch, "rand", lambda *_, **__: noise.clone())
    backbone = comparison.reference_model.backbone
    f = backbone.layer4.forward(
        backbone.layer3(backbone.layer2(backbone.layer1(comparison.reference_model.normalize(x))))
    )
    mask = torch.sigmoid((unit.separate(f) + noise.log() - (1 - noise).log()) / 0.1)
    f_plus, f_minus = mask * f, (1 - mask) * f
    f_tilde = f_minus + (1 - mask) * unit.recalibrate(f_minus)
    z = backbone.head(backbone.neck(f_plus + f_tilde))
    top_incorrect_classes = torch.tensor(
        [
            max((class_index for class_index in range(3) if class_index != label), key=row.__getitem__)
            for row, label in zip(z, Y, strict=True)
        ]
    )

    def compute_auxiliary_loss(features, labels):
        return compute_cross_entropy(unit.auxiliary(features.mean((2, 3))), labels)

    separation = compute_auxiliary_loss(f_plus, Y) + compute_auxiliary_loss(f_minus, top_incorrect_classes)
    comparison.assert_loss_and_gradients(compute_cross_entropy(z, Y) + separation + compute_auxiliary_loss(f_tilde, Y))
