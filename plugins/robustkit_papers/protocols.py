"""The evaluation protocols of the ShapePuri and DFM papers. `step` is a fraction of eps."""

from robustkit import ProtocolSpec

_DFM_PGD_OPTIONS = {"step": 0.01 / (8 / 255), "keep": "last"}

SHAPEPURI = ProtocolSpec(
    "ShapePuri's protocol: examples generated on a frozen source model",
    is_transfer=True,
    attacks={
        "PGD-100": ("pgd", {"steps": 100, "step": 1 / 4, "keep": "last"}),
        "targeted PGD-40": ("pgd", {"steps": 40, "step": 1 / 40, "keep": "last", "targeted": True}),
        "AutoAttack": ("autoattack", {}),
    },
    default_attacks=("PGD-100", "targeted PGD-40"),
)
DFM = ProtocolSpec(
    "DFM's protocol: non-adaptive attacks, scored on one draw",
    is_transfer=False,
    attacks={
        "PGD": ("pgd", {"steps": 40, **_DFM_PGD_OPTIONS}),
        "PGD-20": ("pgd", {"steps": 20, **_DFM_PGD_OPTIONS}),
        "PGD-100": ("pgd", {"steps": 100, **_DFM_PGD_OPTIONS}),
        "DDN": ("ddn", {"steps": 40}),
        "CW": ("cw", {"steps": 500}),
        "STA": ("sta", {"steps": 50}),
        "AA": ("torchattacks:AutoAttack", {}),
        "APGDce": ("apgd", {"steps": 10}),
        "APGDdlr": ("apgd-dlr", {"steps": 10}),
        "FAB": ("fab", {"steps": 10}),
        "Square": ("square", {}),
    },
    default_attacks=("PGD", "DDN", "CW", "STA", "FAB"),
)
