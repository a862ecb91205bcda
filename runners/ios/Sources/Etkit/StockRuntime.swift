#if canImport(ExecuTorchLLM)
    import EtkitCore
    import ExecuTorch
    import ExecuTorchLLM
    import Foundation

    extension ModelBundle {
        /// Reads the manifest of a folder that `etkit export` wrote. No model is loaded yet.
        public init(folder: URL) throws {
            try self.init(folder: folder, runtime: StockRuntime())
        }
    }

    private struct StockRuntime: Runtime {
        func program(_ file: URL) throws -> Program {
            let module = Module(filePath: file.path, loadMode: .mmap)
            try module.load()
            return StockProgram(module: module)
        }

        func runner(model: URL, tokenizer: URL, isMultimodal: Bool) throws -> Runner {
            if isMultimodal {
                let runner = MultimodalRunner(modelPath: model.path, tokenizerPath: tokenizer.path)
                try runner.load()
                return StockMultimodalRunner(runner: runner)
            }
            let runner = TextRunner(modelPath: model.path, tokenizerPath: tokenizer.path)
            try runner.load()
            return StockTextRunner(runner: runner)
        }
    }

    private struct StockProgram: Program {
        let module: Module

        func call(_ method: String, _ arguments: [Argument]) throws -> Floats {
            // Without a pool, each step of a decoding loop would keep its tensors until the loop's end.
            try autoreleasepool {
                let inputs: [ValueConvertible] = arguments.map(tensor)
                // The output is a view into the module, or even into an input. `scalars` copies it.
                return try withExtendedLifetime((module, inputs)) {
                    let outputs: [Value] = try module.execute(method, inputs)
                    guard let output: Tensor<Float> = outputs.first?.tensor() else {
                        throw EtkitError("The method \(method) gave no float32 tensor.")
                    }
                    return Floats(output.scalars(), shape: output.shape)
                }
            }
        }

        private func tensor(_ argument: Argument) -> ValueConvertible {
            switch argument {
            case .floats(let floats): return Tensor<Float>(floats.values, shape: floats.shape)
            case .integers(let values, let shape): return Tensor<Int64>(values, shape: shape)
            case .bytes(let values, let shape): return Tensor<UInt8>(values, shape: shape)
            }
        }
    }

    private struct StockTextRunner: Runner {
        let runner: TextRunner

        func generate(_ segments: [Segment], limit: Int, temperature: Double, onToken: @escaping (String) -> Void)
            throws
        {
            let prompt = segments.compactMap(\.text).joined()
            try runner.generate(prompt, config(limit, temperature), tokenCallback: onToken)
        }

        func stop() { runner.stop() }
        func reset() { runner.reset() }
    }

    private struct StockMultimodalRunner: Runner {
        let runner: MultimodalRunner

        func generate(_ segments: [Segment], limit: Int, temperature: Double, onToken: @escaping (String) -> Void)
            throws
        {
            try runner.generate(segments.map(input), config(limit, temperature), tokenCallback: onToken)
        }

        func stop() { runner.stop() }
        func reset() { runner.reset() }

        private func input(_ segment: Segment) -> MultimodalInput {
            switch segment {
            case .text(let text):
                return MultimodalInput(text)
            case .image(let unit, _):
                let (data, shape) = (unit.values.withUnsafeBytes { Data($0) }, unit.shape)
                return MultimodalInput(Image(floatData: data, width: shape[3], height: shape[2], channels: shape[1]))
            case .audio(let unit, _):
                let (data, shape) = (unit.values.withUnsafeBytes { Data($0) }, unit.shape)
                return MultimodalInput(Audio(floatData: data, batchSize: shape[0], bins: shape[1], frames: shape[2]))
            }
        }
    }

    private func config(_ limit: Int, _ temperature: Double) -> Config {
        Config {
            $0.isEchoEnabled = false
            $0.maximumNewTokens = limit
            $0.temperature = temperature
        }
    }
#endif
