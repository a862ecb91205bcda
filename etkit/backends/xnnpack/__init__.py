"""The XNNPACK backend: graphs become a .pte for the stock runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etkit.backends.base import Backend, FileNames, Sequences, Written
from etkit.backends.xnnpack.audit import Audit
from etkit.backends.xnnpack.constants import constant_methods
from etkit.backends.xnnpack.probe import write_probes
from etkit.backends.xnnpack.program import PteFile, write_file
from etkit.capture.methods import Methods
from etkit.progress import stage
from etkit.quantize.matrices import matrix_size
from etkit.quantize.plan import Plan
from etkit.spec.manifest import Manifest

# The data is collected on disk before the file is put together, and calibrated weights wait there too.
_DISK_PER_WEIGHT = {"none": 2 * 4, "int8": 2, "int4": 2}


class Xnnpack(Backend):
    suffix = "pte"
    is_for_apps = True

    def disk_per_weight(self) -> int:
        return _DISK_PER_WEIGHT[self.recipe.quantize]

    def file_names(self, methods: Methods) -> FileNames:
        name = "preprocessor.pte" if len(methods.preprocessors) == 1 else "{}_preprocessor.pte"
        return FileNames(
            self._method_files(methods, apart=list(methods.encoders) if self.recipe.split else []),
            {modality: name.format(modality) for modality in methods.preprocessors},
        )

    def bytes_by_scheme(self, plan: Plan) -> dict[str, int]:
        return plan.bytes_by_scheme()

    def write(self, folder: Path, methods: Methods, plan: Plan, manifest: Manifest, tokenizer: Any) -> Written:
        graphs, files = methods.graphs, []
        weights = sum(matrix_size(node) for graph in graphs.values() for node in graph.nodes)
        with stage("Writing", weights) as advance:
            for file in dict.fromkeys(manifest.methods.values()):
                own = {name: graph for name, graph in graphs.items() if manifest.methods[name] == file}
                constants = constant_methods(manifest, own, tokenizer) if manifest.decoder_method in own else {}
                files.append(write_file(folder / file, own, plan, constants, advance))
            for modality, file in self.file_names(methods).preprocessors.items():
                write_file(folder / file, {"forward": methods.preprocessors[modality]}, plan)
        return PteFiles(files)


@dataclass
class PteFiles(Written):
    files: list[PteFile]

    def audit(self, exchanges: Mapping[str, Sequences], scratch: Path) -> float:
        largest, path = 0.0, scratch / "probe.pte"
        for file in self.files:
            for name, probe in write_probes(file, exchanges, path).items():
                largest = max(largest, Audit(file.methods[name], probe).run(exchanges[name]))
            path.unlink(missing_ok=True)
        return largest
