import XCTest

@testable import EtkitCore

/// Tests on the vectors and the small bundles that scripts/app_ios.py writes.
class BundleTestCase: XCTestCase {
    var runtime = ScriptedRuntime()
    var runner: ScriptedRunner { runtime.runner }
    var program: ScriptedProgram { runtime.program }

    func file(_ name: String) throws -> URL {
        let folder = try XCTUnwrap(ProcessInfo.processInfo.environment["ETKIT_VECTORS"], "Run scripts/app_ios.py")
        return URL(fileURLWithPath: folder).appendingPathComponent(name)
    }

    /// Opens a bundle on a new runtime. `edits` replace values of its etkit.json, by paths such as "limits.context".
    func open(_ name: String, with edits: [String: JSON] = [:]) throws -> ModelBundle {
        runtime = ScriptedRuntime()
        if edits.isEmpty { return try ModelBundle(folder: file(name), runtime: runtime) }
        let copy = FileManager.default.temporaryDirectory.appendingPathComponent(UUID().uuidString)
        try FileManager.default.copyItem(at: file(name), to: copy)
        addTeardownBlock { try FileManager.default.removeItem(at: copy) }
        let manifest = copy.appendingPathComponent("etkit.json")
        let edited = try edits.reduce(JSON(contentsOf: manifest)) { fields, edit in
            fields.setting(edit.key.components(separatedBy: ".")[...], to: edit.value)
        }
        try Data(edited.description.utf8).write(to: manifest)
        return try ModelBundle(folder: copy, runtime: runtime)
    }

    /// Sends a turn that the model answers with `said`, and checks that the streamed pieces make up the reply.
    @discardableResult
    func exchange(_ chat: Chat, _ text: String, said: String, limit: Int = .max) throws -> Reply {
        var (shown, thought) = ("", "")
        runner.willSay(said)
        let reply = try chat.send(text, options: .init(maxNewTokens: limit, onThinking: { thought += $0 })) {
            shown += $0
        }
        assertSame(shown, reply.text)
        assertSame(thought, reply.thinking ?? "")
        return reply
    }
}

/// Byte for byte: `==` would overlook a difference in Unicode's forms.
func assertSame(_ found: String, _ expected: String, file: StaticString = #filePath, line: UInt = #line) {
    let message = "\(found.debugDescription) is not \(expected.debugDescription)"
    XCTAssert(found.utf8.elementsEqual(expected.utf8), message, file: file, line: line)
}

func assertRefused<Value>(
    _ work: @autoclosure () throws -> Value, saying words: String, file: StaticString = #filePath, line: UInt = #line
) {
    XCTAssertThrowsError(try work(), file: file, line: line) { error in
        XCTAssert(error is EtkitError && "\(error)".contains(words), "\(error)", file: file, line: line)
    }
}

extension JSON {
    init(contentsOf file: URL) throws {
        try self.init(parsing: Data(contentsOf: file).string)
    }

    func text(_ key: String) throws -> String { try XCTUnwrap(self[key]?.string) }
    func count(_ key: String) throws -> Int { try XCTUnwrap(self[key]?.integer) }
    func list(_ key: String) throws -> [JSON] { try XCTUnwrap(self[key]?.array) }

    fileprivate func setting(_ path: ArraySlice<String>, to value: JSON) -> JSON {
        guard let key = path.first else { return value }
        if var items = array, let index = Int(key) {
            items[index] = items[index].setting(path.dropFirst(), to: value)
            return .array(items)
        }
        let member = Member(key, (self[key] ?? [:]).setting(path.dropFirst(), to: value))
        return .object((members ?? []).filter { $0.key != key } + [member])
    }
}
