"""The input of an encoder that takes pictures of any shape.

A cell is the square of pixels that becomes one token. The stock runner hands an encoder one tensor [1, 3, height,
width], and memory is planned for the largest. So the cells are listed: [1, 3, cells, values]. In each colour, a cell's
values are its pixels frame by frame, and then its row and its column. Memory then follows the area, whatever the shape.
"""

import torch
from torch import Tensor

PLACE = 2  # the values after a cell's pixels


def unit_shape(cells: int, side: int, frames: int) -> tuple[int, ...]:
    return 1, 3, cells, frames * side * side + PLACE


def with_places(pixels: Tensor, places: Tensor) -> Tensor:
    """The unit of pixels [3, cells, values] and places [cells, 2]."""
    return torch.cat([pixels, torch.stack([places] * 3)], dim=-1)[None]


def grid_places(rows: int, columns: int) -> Tensor:
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).float()


def cut(frames: Tensor, side: int) -> Tensor:
    """The pixels [3, cells, values] of frames [count, 3, height, width]."""
    rows, columns = frames.shape[2] // side, frames.shape[3] // side
    blocks = frames.reshape(len(frames), 3, rows, side, columns, side).permute(1, 2, 4, 0, 3, 5)
    return blocks.reshape(3, rows * columns, -1)


def as_unit(frames: Tensor, side: int) -> Tensor:
    return with_places(cut(frames, side), grid_places(frames.shape[2] // side, frames.shape[3] // side))
