import Foundation

/// From a picture to the tiles that an encoder takes, by the rule of its `Medium`.
struct Tiler {
    enum Part {
        case text(String)
        case tile(Picture)
    }

    private let rule: Preparation.Rule
    private let filter: Filter
    /// A tile's size, where that is fixed.
    private let unit: Size
    /// The side of the square that becomes one position, where a tile can have any shape.
    private let cell: Int

    init(_ medium: Medium) throws {
        guard let preparation = medium.preparation else { throw EtkitError("This bundle has no rule for pictures.") }
        rule = preparation.rule
        filter = preparation.filter
        unit = Size(medium.unitShape[3], medium.unitShape[2])
        cell = medium.cell ?? 1
    }

    func parts(of picture: Picture, isLowDetail: Bool) -> [Part] {
        switch rule {
        case .stretch:
            return [tile(picture, unit)]
        case .crop(let rule):
            let size = picture.size.map { rule.shortestEdge * $0 / picture.size.shorter }
            let (left, top) = ((size.width - unit.width) >> 1, (size.height - unit.height) >> 1)
            return [.tile(picture.resized(to: size, with: filter).cropped(left: left, top: top, to: unit))]
        case .tile(let rule):
            return tiled(picture, rule, isLowDetail)
        case .fit(let rule):
            return fitted(picture, rule, isLowDetail)
        case .fill(let rule):
            return [tile(picture, filling(picture.size, area: isLowDetail ? rule.lowPixels : rule.maxPixels))]
        }
    }

    private func tile(_ picture: Picture, _ size: Size) -> Part {
        .tile(picture.resized(to: size, with: filter))
    }

    private func tiled(_ picture: Picture, _ rule: Preparation.Tile, _ isLowDetail: Bool) -> [Part] {
        let size = picture.size.map { rule.longestEdge * $0 / picture.size.longer }.map { max(1, $0 + $0 % 2) }
        let scaled = picture.resized(to: size, with: filter)
        let grid = Size((size.width + unit.width - 1) / unit.width, (size.height + unit.height - 1) / unit.height)
        guard rule.split, !isLowDetail, grid.area > 1 else { return [.text(rule.beforeThumbnail), tile(scaled, unit)] }
        let whole = scaled.resized(to: Size(grid.width * unit.width, grid.height * unit.height), with: filter)
        return cut(whole, into: unit, beforeTile: rule.beforeTile, afterRow: rule.afterRow)
            + [.text(rule.afterTiles + rule.beforeThumbnail), tile(whole, unit)]
    }

    private func fitted(_ original: Picture, _ rule: Preparation.Fit, _ isLowDetail: Bool) -> [Part] {
        let narrowest = (original.size.longer + rule.maxRatio - 1) / rule.maxRatio
        let picture = original.resized(to: original.size.map { max($0, narrowest) }, with: filter)
        let size = fitting(picture.size, least: rule.minPixels, most: isLowDetail ? rule.lowPixels : rule.maxPixels)
        guard let tiles = rule.tiles, !isLowDetail, inCells(picture.size).area > tiles.abovePixels else {
            return [tile(picture, size)]
        }
        let whole = picture.resized(to: nearestGrid(to: picture.size, tiles).map { $0 * tiles.side }, with: filter)
        let grid = cut(whole, into: Size(tiles.side, tiles.side), beforeTile: tiles.beforeTile, afterRow: "")
        guard let beforeThumbnail = tiles.beforeThumbnail else { return grid }
        return grid + [.text(beforeThumbnail), tile(picture, size)]
    }

    private func cut(_ picture: Picture, into tile: Size, beforeTile: String, afterRow: String) -> [Part] {
        var parts: [Part] = []
        for row in 0..<picture.height / tile.height {
            let inRow = beforeTile.replacingOccurrences(of: "{row}", with: "\(row + 1)")
            for column in 0..<picture.width / tile.width {
                parts.append(.text(inRow.replacingOccurrences(of: "{column}", with: "\(column + 1)")))
                parts.append(.tile(picture.cropped(left: column * tile.width, top: row * tile.height, to: tile)))
            }
            parts.append(.text(afterRow))
        }
        return parts
    }

    /// Columns and rows. Of grids with one shape, the largest that the picture would fill more than half of.
    private func nearestGrid(to size: Size, _ rule: Preparation.Grid) -> Size {
        func rank(_ grid: Size) -> (Double, Int) {
            let isFilled = 2 * size.area > grid.area * rule.side * rule.side
            let distance = abs(Double(size.width) / Double(size.height) - Double(grid.width) / Double(grid.height))
            return (distance, isFilled ? -grid.area : grid.area)
        }

        let grids = (1...rule.most).flatMap { columns in (1...rule.most / columns).map { Size(columns, $0) } }
        return grids.filter { $0.area >= rule.least }.min { rank($0) < rank($1) } ?? Size(1, 1)
    }

    private func inCells(_ size: Size) -> Size {
        size.map { max(1, cells(in: Double($0), .toNearestOrEven)) * cell }
    }

    private func fitting(_ size: Size, least: Int, most: Int) -> Size {
        let rounded = inCells(size)
        if rounded.area > most {
            let shrink = (Double(size.area) / Double(most)).squareRoot()
            return size.map { max(1, cells(in: Double($0) / shrink, .down)) * cell }
        }
        if rounded.area < least {
            let growth = (Double(least) / Double(size.area)).squareRoot()
            return size.map { cells(in: Double($0) * growth, .up) * cell }
        }
        return rounded
    }

    /// A side that would have no cell gets one, and the other then keeps the picture's shape as far as it can.
    private func filling(_ size: Size, area: Int) -> Size {
        let growth = (Double(area) / Double(size.area)).squareRoot()
        var grid = size.map { cells(in: Double($0) * growth, .down) }
        if grid.area == 0 {
            let longer = min(size.longer / size.shorter, area / (cell * cell))
            grid = grid.width > 0 ? Size(longer, 1) : Size(1, longer)
        }
        return grid.map { $0 * cell }
    }

    private func cells(in length: Double, _ rounding: FloatingPointRoundingRule) -> Int {
        Int((length / Double(cell)).rounded(rounding))
    }
}
