SMALL_SETTINGS = {
    "epochs": 1,
    "batch_size": 32,
    "quiet": True,
    "pgd.steps": 1,
    "precision": "fp32",
    "validation_attack": "fgsm",
}
