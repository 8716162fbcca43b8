"""The return value of the `model_source` hook."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from torch import nn

from robustkit.data.decoding import Shape


@dataclass(frozen=True)
class ModelDefinition:
    """A network's constructor, with the preprocessing that the network expects."""

    name: str
    """The value of `--model` that reopens the model from any working directory. A run stores it."""
    create: Callable[[Shape, int], nn.Module]
    """Builds the network for an image shape (channels, height, width) and an output count."""
    is_trained: bool = False
    """True if `create` returns trained weights, so that the model can be evaluated without `--weights`."""
    has_pretrained_weights: bool = False
    """True if the source supports `--pretrained`."""
    image_shape: Shape | None = None
    """The shape that images are resized to unless `--size` is set. None to derive it from the data."""
    size: int = 224
    """Without `image_shape`, the side in pixels that large images and images of mixed sizes are resized to."""
    crop: float = 1.0
    """The central fraction of an image that is kept when it is resized."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """The core normalises images in [0, 1] by `mean` and `std` before the network. Empty for no normalisation."""
    classes: tuple[str, ...] = ()
    """The class name of each output. Empty to take them from the data."""
    output_count: int | None = None
    """The number of outputs of the pretrained weights."""
    head: str | None = None
    """The name of the module whose weight has a row per class, which determines the output count of `--weights`."""
    fingerprint: str = ""
    """A string that changes with the model, such as a hash of its file. A change invalidates stored results."""
    interpolation: str = "bicubic"
    """The resampling filter, as timm names it."""
    crop_mode: str = "center"
    """timm's crop mode (`center`, `squash` or `border`), or `center_floor`, which rounds the crop's offset down."""
    always_crop: bool = False
    """True if the weights expect `crop` on image files that already have the input size."""
    is_trainable: bool = True
    """False if the network has no training mode, as an exported graph has none. `train` then rejects it."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The metadata of the model's file. That of `robustkit export` supplies the classes and the preprocessing."""
    list_notes: Callable[[nn.Module], Iterable[str]] = lambda _network: ()
    """Returns what the source decided for a result of `create`, one sentence each. Commands print them at the start."""

    def get_normalization(self, channel_count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Adapt `mean` and `std` to the images.

        Args:
            channel_count: The number of channels of the images.

        Returns:
            `mean` and `std`, each averaged to one value unless its length is 0, 1 or `channel_count`.
        """
        if len(self.mean) in (0, 1, channel_count):
            return self.mean, self.std
        return (sum(self.mean) / len(self.mean),), (sum(self.std) / len(self.std),)
