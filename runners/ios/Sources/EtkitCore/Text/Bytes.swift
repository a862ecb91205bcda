/// UTF-8. Markers are looked for in this, since a `String` compares whole characters: to it, "\r\n" holds no "\n".
typealias Bytes = ArraySlice<UInt8>

extension String {
    var bytes: Bytes { Bytes(utf8) }
}

extension Collection<UInt8> {
    /// Invalid bytes become U+FFFD.
    var string: String { String(decoding: self, as: UTF8.self) }
}

extension UInt8 {
    var isSpace: Bool { self == 32 || (self >= 9 && self <= 13) }
    var continuesCharacter: Bool { self & 0xC0 == 0x80 }
}

extension Bytes {
    var withoutLeadingSpace: Bytes { drop(while: \.isSpace) }

    var trimmed: Bytes {
        guard let last = lastIndex(where: { !$0.isSpace }) else { return [] }
        return self[...last].withoutLeadingSpace
    }

    func ends(with marker: String) -> Bool {
        suffix(marker.utf8.count).elementsEqual(marker.utf8)
    }

    /// The text before and after the first of any of the markers.
    func split(at markers: [String]) -> (before: Bytes, marker: String, after: Bytes)? {
        for index in indices {
            for marker in markers where self[index] == marker.utf8.first && self[index...].starts(with: marker.utf8) {
                return (self[..<index], marker, self[(index + marker.utf8.count)...])
            }
        }
        return nil
    }

    /// Without an end that further tokens could make into one of the markers.
    func droppingStart(of markers: [String]) -> Bytes {
        let longest = markers.map(\.utf8.count).max() ?? 0
        let start = indices.suffix(longest).first { index in markers.contains { $0.utf8.starts(with: self[index...]) } }
        return self[..<(start ?? endIndex)]
    }

    /// Without a last character whose remaining bytes are yet to come.
    var wholeCharacters: Bytes {
        guard let lead = suffix(3).lastIndex(where: { !$0.continuesCharacter }) else { return self }
        let length = (~self[lead]).leadingZeroBitCount
        return endIndex - lead < length ? self[..<lead] : self
    }
}
