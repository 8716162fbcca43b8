"""Train image classifiers to withstand adversarial attacks, and measure truthfully how robust they are."""

import lazy_loader

# The public API is listed in __init__.pyi, and imported on first use so that `--help` needs no torch.
_get_public_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Return a name of the public API, or an installed analysis."""
    if name not in __all__ and not name.startswith("_"):
        from robustkit.runtime import entry_points

        if name in entry_points.list_entry_points(entry_points.ANALYSIS_GROUP):
            return entry_points.load_entry_point(name, entry_points.ANALYSIS_GROUP)
    return _get_public_attribute(name)
