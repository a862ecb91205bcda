import Foundation

/// A recording, with samples from -1 to 1. Those of several channels take turns.
public struct Sound: Sendable {
    public let samples: [Float]
    public let rate: Int
    public let channels: Int

    var seconds: Double { Double(samples.count / channels) / Double(rate) }

    public init(samples: [Float], rate: Int, channels: Int = 1) throws {
        guard rate > 0, channels > 0, samples.count % channels == 0 else {
            throw EtkitError("These \(samples.count) samples are not a sound of \(channels) channels at \(rate) Hz.")
        }
        self.samples = samples
        self.rate = rate
        self.channels = channels
    }

    func mono(at newRate: Int) -> [Float] {
        let starts = stride(from: 0, to: samples.count, by: channels)
        let mixed = channels == 1 ? samples : starts.map { samples[$0..<$0 + channels].reduce(0, +) / Float(channels) }
        return newRate == rate ? mixed : Self.resampled(mixed, from: rate, to: newRate)
    }

    /// By a windowed sinc, which also removes the tones that the new rate can't hold.
    private static func resampled(_ samples: [Float], from rate: Int, to newRate: Int) -> [Float] {
        let (zeroCrossings, passedShare) = (32.0, 0.95)
        let cutoff = passedShare * min(1, Double(newRate) / Double(rate))
        let reach = Int((zeroCrossings / cutoff).rounded(.up))

        func kernel(phase: Int) -> [Float] {
            (-reach...reach).map { tap in
                let offset = Double(tap) - Double(phase) / Double(newRate)
                let window = cos(.pi / 2 * offset / Double(reach + 1))
                return Float(cutoff * sinc(cutoff * offset) * window * window)
            }
        }

        let silence = [Float](repeating: 0, count: reach)
        let padded = silence + samples + silence
        // New samples fall at only a few places between two old ones.
        var kernels: [Int: [Float]] = [:]
        return (0..<(samples.count * newRate + rate / 2) / rate).map { index in
            let (first, phase) = (index * rate).quotientAndRemainder(dividingBy: newRate)
            let weights = kernels[phase] ?? kernel(phase: phase)
            kernels[phase] = weights
            var (sum, tap): (Float, Int) = (0, 0)
            while tap < weights.count {
                sum += weights[tap] * padded[first + tap]
                tap += 1
            }
            return sum
        }
    }
}
