// Resizing as the model's processor does it. CoreGraphics doesn't say which filter it takes.

import Foundation

enum Filter: String, Decodable {
    case nearest, box, bilinear, hamming, bicubic, lanczos

    var radius: Double {
        switch self {
        case .nearest, .box: 0.5
        case .bilinear, .hamming: 1
        case .bicubic: 2
        case .lanczos: 3
        }
    }

    func weight(at offset: Double) -> Double {
        let x = abs(offset)
        switch self {
        case .nearest, .box: return offset > -0.5 && offset <= 0.5 ? 1 : 0
        case _ where x >= radius: return 0
        case .bilinear: return 1 - x
        case .hamming: return sinc(x) * (0.54 + 0.46 * cos(.pi * x))
        case .bicubic where x < 1: return (1.5 * x - 2.5) * x * x + 1
        case .bicubic: return -0.5 * (x - 1) * (x - 2) * (x - 2)
        case .lanczos: return sinc(x) * sinc(x / 3)
        }
    }
}

func sinc(_ x: Double) -> Double {
    x == 0 ? 1 : sin(.pi * x) / (.pi * x)
}

extension Picture {
    func resized(to size: Size, with filter: Filter) -> Picture {
        if size == self.size { return self }
        return turned(withRowsOf: size.width, filter).turned(withRowsOf: size.height, filter)
    }

    /// Resizes each row and writes it as a column. Twice over, that does both directions.
    private func turned(withRowsOf length: Int, _ filter: Filter) -> Picture {
        let taps = (0..<length).map { self.taps(for: $0, of: length, filter) }
        var result = [UInt8](repeating: 0, count: length * height * 3)
        rgb.withUnsafeBufferPointer { source in
            for row in 0..<height {
                for (column, (first, weights)) in taps.enumerated() {
                    var (red, green, blue): (Float, Float, Float) = (0.5, 0.5, 0.5)
                    var (tap, pixel) = (0, (row * width + first) * 3)
                    // Unlike `for`, this is bearable in a debug build.
                    while tap < weights.count {
                        let weight = weights[tap]
                        red += weight * Float(source[pixel])
                        green += weight * Float(source[pixel + 1])
                        blue += weight * Float(source[pixel + 2])
                        tap += 1
                        pixel += 3
                    }
                    let target = (column * height + row) * 3
                    result[target] = UInt8(max(0, min(255, red)))
                    result[target + 1] = UInt8(max(0, min(255, green)))
                    result[target + 2] = UInt8(max(0, min(255, blue)))
                }
            }
        }
        return Picture(Size(height, length), result)
    }

    /// The pixels of a row that make up one of the resized row, and their shares.
    private func taps(for column: Int, of length: Int, _ filter: Filter) -> (first: Int, weights: [Float]) {
        let scale = Double(width) / Double(length)
        // For shrinking, the filter widens to cover every pixel.
        let spread = filter == .nearest ? 1 : max(1, scale)
        let (centre, reach) = ((Double(column) + 0.5) * scale, filter.radius * spread)
        let pixels = max(0, Int(centre - reach + 0.5))..<min(width, Int(centre + reach + 0.5))
        let weights = pixels.map { filter.weight(at: (Double($0) + 0.5 - centre) / spread) }
        let total = weights.reduce(0, +)
        return (pixels.lowerBound, weights.map { total == 0 ? 0 : Float($0 / total) })
    }
}
