from torch import nn


def create_convolution_block(channel_count: int, hidden_width: int) -> nn.Sequential:
    """Create the three-convolution network that FSR uses for S and R, and DFM for φ."""
    return nn.Sequential(
        nn.Conv2d(channel_count, hidden_width, 3, padding=1, bias=False),
        nn.BatchNorm2d(hidden_width),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden_width, hidden_width, 3, padding=1, bias=False),
        nn.BatchNorm2d(hidden_width),
        nn.ReLU(inplace=True),
        nn.Conv2d(hidden_width, channel_count, 3, padding=1, bias=False),
    )
