"""The autoencoder, written in plain torch."""

from torch import nn

IMAGE_SIDE = 32
BATCH_SIZE = 64
LEARNING_RATE = 1e-3


def autoencoder() -> nn.Sequential:
    """Squeezes a 3x32x32 image in [0, 1] to 128x8x8 and back, with 751,875 parameters."""
    return nn.Sequential(
        nn.Conv2d(3, 256, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(256, 128, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(128, 128, 3, padding=1),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(128, 256, 3, padding=1),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(256, 3, 3, padding=1),
    )
