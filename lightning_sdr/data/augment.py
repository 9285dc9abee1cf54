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
    """Flip (N, C, H, W) images, pad them with black and crop them back to their size, as drawn."""
    count, channels, height, width = images.shape
    padded_width = width + 2 * padding
    top, left, flip = draws[:, :, None].unbind(1)
    rows = top + torch.arange(height, device=images.device)
    columns = left + torch.arange(width, device=images.device)
    columns = torch.where(flip.bool(), padded_width - 1 - columns, columns)
    sources = (rows[:, :, None] * padded_width + columns[:, None]).view(count, 1, height * width)
    padded = functional.pad(images, [padding] * 4).flatten(2)
    return padded.gather(2, sources.expand(-1, channels, -1)).view(images.shape)
