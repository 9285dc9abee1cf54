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
    padded = functional.pad(images, [padding] * 4)
    both_ways = torch.cat([padded, padded.flip(3)]).contiguous()
    image_stride, channel_stride, row_stride, _ = both_ways.stride()
    top, left, flip = draws.unbind(1)
    sources = flip * count + torch.arange(count, device=images.device)
    # View the crop that starts at each byte; picking among those copies whole rows at a time.
    starts = (2 * count - 1) * image_stride + 2 * padding * (row_stride + 1) + 1
    crops = both_ways.as_strided(
        (starts, channels, height, width), (1, channel_stride, row_stride, 1)
    )
    return crops.index_select(0, sources * image_stride + top * row_stride + left)
