"""From a picture to the tiles that an encoder takes, by a rule of etkit.json. docs/media.md has the rules in words."""

import math
from collections.abc import Iterator
from typing import Any

from PIL import Image

Rule = dict[str, Any]
Parts = Iterator[str | Image.Image]  # tiles, and the text between them
Size = tuple[int, int]  # width and height


def tiles(picture: Image.Image, rule: Rule, medium: dict[str, Any], is_low: bool = False) -> Parts:
    """`medium` is an entry of etkit.json's `media`. With `is_low` there is one tile."""
    resample = Image.Resampling[rule["resample"].upper()]
    if rule["rule"] in ("fit", "fill"):
        most, cell = rule["low_pixels" if is_low else "max_pixels"], medium["cell"]
        if rule["rule"] == "fill":
            yield picture.resize(_filling(picture.size, cell, most), resample)
            return
        grid, least = rule.get("tiles"), math.ceil(max(picture.size) / rule["max_ratio"])
        picture = picture.resize((max(picture.width, least), max(picture.height, least)), resample)
        if grid and not is_low and math.prod(_in_cells(picture.size, cell)) > grid["above_pixels"]:
            yield from _grid(picture, _nearest_grid(picture.size, grid), (grid["side"],) * 2, grid, resample)
            if grid["before_thumbnail"] is None:
                return
            yield grid["before_thumbnail"]
        yield picture.resize(_fitting(picture.size, cell, rule["min_pixels"], most), resample)
        return
    height, width = medium["unit_shape"][2:]
    if rule["rule"] == "crop":
        size = [int(rule["shortest_edge"] * side / min(picture.size)) for side in picture.size]
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        picture = picture.resize((size[0], size[1]), resample).crop((left, top, left + width, top + height))
    elif rule["rule"] == "tile":
        size = [int(rule["longest_edge"] * side / max(picture.size)) for side in picture.size]
        picture = picture.resize((max(1, size[0] + size[0] % 2), max(1, size[1] + size[1] % 2)), resample)
        columns, rows = math.ceil(picture.width / width), math.ceil(picture.height / height)
        if rule["split"] and not is_low and columns * rows > 1:
            picture = picture.resize((columns * width, rows * height), resample)
            yield from _grid(picture, (columns, rows), (width, height), rule, resample)
            yield rule["after_tiles"]
        yield rule["before_thumbnail"]
    yield picture.resize((width, height), resample)


def _grid(picture: Image.Image, grid: Size, tile: Size, text: Rule, resample: Image.Resampling) -> Parts:
    (columns, rows), (width, height) = grid, tile
    picture = picture.resize((columns * width, rows * height), resample)
    for row in range(rows):
        for column in range(columns):
            yield text["before_tile"].format(row=row + 1, column=column + 1)
            yield picture.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        yield text.get("after_row", "")


def _nearest_grid(size: Size, rule: Rule) -> Size:
    """Of grids with one shape, the largest that the picture would fill more than half of."""
    counts = range(1, rule["most"] + 1)
    grids = [(columns, rows) for columns in counts for rows in counts if rule["least"] <= columns * rows <= counts[-1]]

    def rank(grid: Size) -> tuple[float, int]:
        is_filled = 2 * math.prod(size) > math.prod(grid) * rule["side"] ** 2
        return abs(size[0] / size[1] - grid[0] / grid[1]), -math.prod(grid) if is_filled else math.prod(grid)

    return min(grids, key=rank)


def _in_cells(size: Size, cell: int) -> Size:
    width, height = (max(1, round(side / cell)) * cell for side in size)  # a half goes to the even number
    return width, height


def _fitting(size: Size, cell: int, least: float, most: float) -> Size:
    width, height = _in_cells(size, cell)
    if width * height > most:
        shrink = math.sqrt(math.prod(size) / most)
        width, height = (max(1, math.floor(side / shrink / cell)) * cell for side in size)
    elif width * height < least:
        growth = math.sqrt(least / math.prod(size))
        width, height = (math.ceil(side * growth / cell) * cell for side in size)
    return width, height


def _filling(size: Size, cell: int, area: int) -> Size:
    """A side that would have no cell gets one, and the other then keeps the picture's shape as far as it can."""
    growth = math.sqrt(area / math.prod(size))
    columns, rows = (math.floor(side * growth / cell) for side in size)
    if not (columns and rows):
        longer = min(max(size) // min(size), area // cell**2)
        columns, rows = (longer, 1) if columns else (1, longer)
    return columns * cell, rows * cell
