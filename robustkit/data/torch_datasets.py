"""Reads the class names that a torch Dataset declares."""

from torch.utils.data import DataLoader, Subset


def find_class_names(data: object) -> tuple[str, ...]:
    """Return the attribute `classes` of a Dataset, as torchvision's have it, also through a DataLoader or a Subset.

    It is empty if there are no such names, or if a `target_transform` may have changed the meaning of the labels.
    """
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    names = getattr(data, "classes", ())
    if getattr(data, "target_transform", None) or not isinstance(names, list | tuple):
        return ()
    return tuple(names) if all(isinstance(name, str) for name in names) and len(set(names)) == len(names) else ()
