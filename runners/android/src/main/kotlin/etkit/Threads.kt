package etkit

import java.io.File
import org.pytorch.executorch.Module
import org.pytorch.executorch.extension.llm.LlmModule

// ExecuTorch has one pool of threads. Making a `Module` or an `LlmModule` replaces it by one of its favourite size, and
// a model that was loaded before then uses freed memory. So the size is settled once, to that of `LlmModule`.

private const val KEEP_THE_POOL = -1

private val settled = lazy {
    val empty = File.createTempFile("empty", null)
    runCatching { LlmModule(empty.path, empty.path, 0f).close() } // it sets the size before it reads its files
    empty.delete()
}

internal fun settleThreads() {
    settled.value
}

internal fun loadModule(file: File): Module = Module.load(file.path, Module.LOAD_MODE_MMAP, KEEP_THE_POOL)
