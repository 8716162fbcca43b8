import robustkit


def run_quiet_evaluation(model, *data, **settings):
    """Evaluate on `images, labels`, on one data object, or without `data` on the test images of a run."""
    return robustkit.evaluate(model, data if len(data) == 2 else data[0] if data else None, quiet=True, **settings)


def get_failed_checks(result):
    return {check["name"] for check in result.checks if not check["passed"]}
