// swift-tools-version:5.9

import PackageDescription

// ExecuTorch's package holds binaries for Apple's platforms alone. Elsewhere the code that calls it is left out.
#if os(macOS)
    let packages: [Package.Dependency] = [
        .package(url: "https://github.com/pytorch/executorch.git", branch: "swiftpm-1.5.1")
    ]
    let libraries = [
        "executorch", "executorch_llm", "backend_xnnpack", "kernels_optimized", "kernels_quantized", "kernels_llm",
    ]
#else
    let packages: [Package.Dependency] = []
    let libraries: [String] = []
#endif
let executorch: [Target.Dependency] = libraries.map { .product(name: $0, package: "executorch") }

let package = Package(
    name: "Etkit",
    platforms: [.iOS(.v17), .macOS(.v14)],
    products: [.library(name: "Etkit", targets: ["Etkit"])],
    dependencies: packages,
    targets: [
        .target(name: "EtkitCore"),
        .target(name: "Etkit", dependencies: [.target(name: "EtkitCore")] + executorch),
        .testTarget(name: "EtkitTests", dependencies: ["Etkit", "EtkitCore"]),
    ]
)
