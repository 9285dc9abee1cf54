"""Random crops and flips for a whole batch at once, each image with its own."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_padding(image_size: int) -> int:
    """Return the papers' 4 pixels for a side of 32, and as much in proportion for others."""
    return max(1, round(image_size / 8))


def draw_augmentations(count: int, padding: int, flip: bool, seed: int) -> Tensor:
    """Return a row for each image: its crop's top and left, and 1 if it is to be flipped."""
    generator = torch.Generator().manual_seed(seed)
    corners = torch.randint(2 * padding + 1, (count, 2), generator=generator)
    flips = torch.randint(2 if flip else 1, (count, 1), generator=generator)
    return torch.cat([corners, flips], dim=1)


def crop_and_flip(images: Tensor, draws: Tensor, padding: int) -> Tensor:
    """Pad (N, C, H, W) images with black, crop them back to their size and flip them, as drawn."""
    count, _, height, width = images.shape
    top, left, flip = draws.unbind(1)
    windows = functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(flip.bool().view(-1, 1, 1, 1), crops.flip(3), crops)
