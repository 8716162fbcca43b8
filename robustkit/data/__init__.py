"""Images and labels: storage, splits, loading and augmentation. `__init__.pyi` lists the API for data sources."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
