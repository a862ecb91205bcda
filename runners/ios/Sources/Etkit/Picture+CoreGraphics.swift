#if canImport(ImageIO)
    import CoreGraphics
    import EtkitCore
    import Foundation
    import ImageIO

    extension Picture {
        /// Decodes a file's contents, such as a JPEG or an HEIC, and turns the picture upright.
        public init(data: Data) throws {
            // Only a thumbnail gets the file's orientation applied. With no limit given, it has the full size.
            let options = [
                kCGImageSourceCreateThumbnailFromImageAlways: true, kCGImageSourceCreateThumbnailWithTransform: true,
            ]
            guard let source = CGImageSourceCreateWithData(data as CFData, nil),
                let image = CGImageSourceCreateThumbnailAtIndex(source, 0, options as CFDictionary)
            else { throw EtkitError("This data is not a picture that ImageIO can read.") }
            try self.init(image)
        }

        /// Takes an upright image. White goes behind what is transparent.
        public init(_ image: CGImage) throws {
            let (width, height) = (image.width, image.height)
            // CoreGraphics draws into no bitmap of three bytes a pixel.
            var padded = [UInt8](repeating: 255, count: width * height * 4)
            try padded.withUnsafeMutableBytes { buffer in
                guard let space = CGColorSpace(name: CGColorSpace.sRGB),
                    let context = CGContext(
                        data: buffer.baseAddress, width: width, height: height, bitsPerComponent: 8,
                        bytesPerRow: width * 4, space: space, bitmapInfo: CGImageAlphaInfo.noneSkipLast.rawValue)
                else { throw EtkitError("CoreGraphics can't draw a picture of \(width)x\(height).") }
                context.draw(image, in: CGRect(x: 0, y: 0, width: width, height: height))
            }
            try self.init(width: width, height: height, rgba: padded)
        }
    }
#endif
