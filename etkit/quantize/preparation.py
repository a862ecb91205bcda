"""Get a model's graphs ready for quantization, and calibrate its coarsest layers."""

from pathlib import Path

from etkit.capture.methods import Methods
from etkit.graph import ops
from etkit.graph.ir import Graph
from etkit.progress import stage
from etkit.quantize.examples.base import Examples
from etkit.quantize.layerwise import Calibration
from etkit.quantize.plan import Plan, chosen_schemes
from etkit.quantize.ranges import half_precision
from etkit.quantize.rotate import rotate
from etkit.quantize.schemes import FLOAT
from etkit.quantize.sensitivity import sensitive_modules
from etkit.quantize.survey import Survey, survey
from etkit.quantize.vocabulary import divide_tables
from etkit.spec.recipe import Recipe
from etkit.spec.speech import ENCODER

# Up to this many int4 weights the float model runs alongside, which doubles the time. Wider layers than such
# models have would also need more samples than there are, to fit a correction to.
_SMALL_MODEL = 700_000_000


class Quantization:
    """Making one rewrites the graphs and settles the plan."""

    def __init__(self, recipe: Recipe, methods: Methods, examples: Examples, scratch: Path) -> None:
        self._recipe, self._methods, self._examples = recipe, methods, examples
        decoders, encoders = [*methods.decoder.values()], [*methods.encoders.values()]
        quantized = {key for key, scheme in chosen_schemes(recipe, decoders, encoders).items() if scheme != FLOAT}
        self._surveyed = Survey()
        sensitive: set[str] = set()
        if quantized:
            with stage("Rotating"):
                self._survey(quantized)
                sensitive = sensitive_modules(methods.main, self._surveyed.inputs)
                for graph in decoders:
                    self._rewrite(graph)
                for graph in encoders:
                    self._rotate(graph)
        self.plan = Plan(recipe, decoders, encoders, scratch, sensitive, examples.needs_groups)
        for graph in decoders if recipe.quantize != "none" else ():
            self._halve_caches(graph)

    def _survey(self, quantized: set[str]) -> None:
        for name, sequences in self._examples.for_survey().items():
            found = survey(self._methods.graphs[name], sequences, quantized)
            self._surveyed.inputs |= found.inputs
            self._surveyed.scores += found.scores

    def _rotate(self, graph: Graph) -> None:
        rotate(graph, self._surveyed.inputs, self._recipe.calibration != "none", self._examples.is_delicate)

    def _rewrite(self, graph: Graph) -> None:
        self._rotate(graph)
        if self._recipe.quantize == "int4":
            divide_tables(graph)

    def _halve_caches(self, graph: Graph) -> None:
        if not graph.states:
            return
        attentions = [node for node in graph.nodes if node.op is ops.attend]
        scores, origins = dict(zip(attentions, self._surveyed.scores, strict=False)), {}
        if self._methods.speech:
            [encoded] = self._methods.encoders[ENCODER].outputs
            origins = {node: encoded for node in graph.inputs if node.type == encoded.type}
        caches, halved = half_precision(graph, scores, origins)
        self.plan.half_caches |= caches
        self.plan.half_attention |= halved

    def calibrate(self) -> None:
        if self.plan.bits != 4:
            self._recipe.set_aside("calibration", "only int4 is calibrated")
        bits = 8 if self._examples.is_delicate else 4
        if self.plan.bits > bits or self._recipe.calibration == "none":
            return
        for course in self._examples.courses(self._rewrite):
            calibration = Calibration(course.graph, self.plan, bits)
            if calibration.weights:
                calls = course.calls()
                what = course.name or f"on {sum(inputs[0].shape[1] for inputs in calls):,} positions"
                with stage(f"Calibrating {what}", calibration.weights) as advance:
                    calibration.run(calls, self.plan.bits == 4 and calibration.weights <= _SMALL_MODEL, advance)
