struct Size: Equatable {
    let width: Int
    let height: Int

    var area: Int { width * height }
    var longer: Int { max(width, height) }
    var shorter: Int { min(width, height) }

    init(_ width: Int, _ height: Int) {
        self.width = width
        self.height = height
    }

    func map(_ side: (Int) -> Int) -> Size {
        Size(side(width), side(height))
    }
}

/// An upright picture: three bytes for each pixel, row by row from the top.
public struct Picture: Sendable {
    public let width: Int
    public let height: Int
    public let rgb: [UInt8]

    var size: Size { Size(width, height) }

    public init(width: Int, height: Int, rgb: [UInt8]) throws {
        guard width > 0, height > 0, rgb.count == width * height * 3 else {
            throw EtkitError("These \(rgb.count) bytes are not a picture of \(width)x\(height) in RGB.")
        }
        self.init(Size(width, height), rgb)
    }

    /// Each pixel's fourth byte is ignored.
    public init(width: Int, height: Int, rgba: [UInt8]) throws {
        guard rgba.count == width * height * 4 else {
            throw EtkitError("These \(rgba.count) bytes are not a picture of \(width)x\(height) in RGBA.")
        }
        var rgb = [UInt8](repeating: 0, count: rgba.count / 4 * 3)
        for index in rgb.indices { rgb[index] = rgba[index + index / 3] }
        try self.init(width: width, height: height, rgb: rgb)
    }

    init(_ size: Size, _ rgb: [UInt8]) {
        width = size.width
        height = size.height
        self.rgb = rgb
    }

    /// What lies outside the picture is black.
    func cropped(left: Int, top: Int, to size: Size) -> Picture {
        var cut = [UInt8](repeating: 0, count: size.area * 3)
        let columns = (left..<left + size.width).clamped(to: 0..<width)
        for row in (top..<top + size.height).clamped(to: 0..<height) {
            let source = (row * width + columns.lowerBound) * 3
            let target = ((row - top) * size.width + columns.lowerBound - left) * 3
            cut[target..<target + columns.count * 3] = rgb[source..<source + columns.count * 3]
        }
        return Picture(size, cut)
    }
}
