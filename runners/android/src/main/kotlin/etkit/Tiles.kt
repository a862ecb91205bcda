package etkit

import kotlin.math.abs
import kotlin.math.ceil
import kotlin.math.floor
import kotlin.math.round
import kotlin.math.sqrt

/** A tile, and the text before it. The last may have only text. */
internal class Tile(val before: String, val picture: Picture?)

/** From a picture to an encoder's tiles, by the rule of `medium` in etkit.json. */
internal class Tiler(private val medium: Facts) {
    private val rule = medium["preparation"]
    private val filter = Filter.valueOf(rule["resample"].text.uppercase())
    private val tile = medium["unit_shape"].items.let { Size(it[3].int, it[2].int) }
    private val cell get() = medium["cell"].int
    private val Picture.size get() = Size(width, height)
    private val Picture.mostPixels get() = rule[if (isLow) "low_pixels" else "max_pixels"].int

    fun tiles(picture: Picture): List<Tile> = when (rule["rule"].text) {
        "tile" -> tiled(picture)
        "fit" -> fitted(picture)
        "fill" -> listOf(Tile("", picture.resized(filling(picture.size, picture.mostPixels), filter)))
        "crop" -> listOf(Tile("", middleOf(picture)))
        else -> listOf(Tile("", picture.resized(tile, filter)))
    }

    private fun middleOf(picture: Picture): Picture {
        val size = picture.size.map { rule["shortest_edge"].int.toLong() * it / picture.size.shorter }
        return picture.resized(
            size,
            filter,
        ).cropped((size.width - tile.width) / 2, (size.height - tile.height) / 2, tile)
    }

    private fun tiled(picture: Picture): List<Tile> {
        val size = picture.size.map { rule["longest_edge"].int.toLong() * it / picture.size.longer }
        var whole = picture.resized(size.map { maxOf(1, it + it % 2) }, filter)
        val grid = Size((whole.width - 1) / tile.width + 1, (whole.height - 1) / tile.height + 1)
        var parts = emptyList<Tile>()
        if (rule["split"].isTrue && !picture.isLow && grid.area > 1) {
            whole = whole.resized(Size(grid.width * tile.width, grid.height * tile.height), filter)
            parts = cut(whole, tile, rule) + Tile(rule["after_tiles"].text, null)
        }
        return parts + Tile(rule["before_thumbnail"].text, whole.resized(tile, filter))
    }

    private fun fitted(given: Picture): List<Tile> {
        val least = ceil(given.size.longer.toDouble() / rule["max_ratio"].int)
        val picture = if (given.size.shorter <
            least
        ) {
            given.resized(given.size.map { maxOf(it, least.toInt()) }, filter)
        } else {
            given
        }
        val whole = picture.resized(fitting(picture.size, given.mostPixels), filter)
        val grid = rule["tiles"]
        if (!grid.exists ||
            given.isLow ||
            inCells(picture.size).area <= grid["above_pixels"].int
        ) {
            return listOf(Tile("", whole))
        }
        val side = grid["side"].int
        val parts =
            cut(picture.resized(nearestGrid(picture.size, grid).map { it * side }, filter), Size(side, side), grid)
        return parts + listOfNotNull(grid["before_thumbnail"].orNull()?.let { Tile(it.text, whole) })
    }

    private fun cut(picture: Picture, size: Size, texts: Facts) =
        (0 until picture.height / size.height).flatMap { row ->
            (0 until picture.width / size.width).map { column ->
                val before = texts["before_tile"].text.replace(
                    "{row}",
                    "${row + 1}",
                ).replace("{column}", "${column + 1}")
                Tile(before, picture.cropped(column * size.width, row * size.height, size))
            } + Tile(texts["after_row"].orNull()?.text.orEmpty(), null)
        }

    /** Of grids with one shape, the largest that the picture would fill more than half of. */
    private fun nearestGrid(size: Size, grid: Facts): Size {
        val counts = 1..grid["most"].int
        val grids = counts.flatMap { columns -> counts.map { Size(columns, it) } }
        val tileArea = grid["side"].int.let { it * it }
        return grids.filter { it.area >= grid["least"].int && it.area <= counts.last }.minWith(
            compareBy(
                { abs(size.width.toDouble() / size.height - it.width.toDouble() / it.height) },
                { if (2 * size.area > it.area * tileArea) -it.area else it.area },
            ),
        )
    }

    private fun inCells(size: Size) = size.map { maxOf(1.0, round(it.toDouble() / cell)) * cell }

    private fun fitting(size: Size, most: Int): Size {
        val least = rule["min_pixels"].int
        return when {
            inCells(size).area > most -> size.map { maxOf(1.0, floor(it / sqrt(size.area / most) / cell)) * cell }
            inCells(size).area < least -> size.map { ceil(it * sqrt(least / size.area) / cell) * cell }
            else -> inCells(size)
        }
    }

    /** A side that would have no cell gets one, and the other then keeps the picture's shape as far as it can. */
    private fun filling(size: Size, area: Int): Size {
        val cells = size.map { floor(it * sqrt(area / size.area) / cell) }
        val longer = minOf(size.longer / size.shorter, area / (cell * cell))
        return (if (cells.area > 0) cells else cells.map { if (it > 0) longer else 1 }).map { it * cell }
    }
}
