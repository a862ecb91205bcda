"""How far two models' logits are apart, and how far they may be."""

from dataclasses import dataclass, field, fields

import numpy as np
from torch import Tensor

from etkit.spec.fidelity import FLOAT_TOLERANCE, Distance
from etkit.spec.manifest import Manifest


@dataclass(frozen=True)
class Tolerance:
    """Exact builds are held to the largest logit error; lossy ones to means, which one odd position can't upset."""

    logit_error: float = np.inf  # the largest, in standard deviations of the logits
    kl: float = np.inf
    noise: float = np.inf  # mean error over the logits' spread: it catches a broken model whose logits are flat
    embeddings: float = FLOAT_TOLERANCE  # relative error of the decoder's input

    @classmethod
    def of(cls, manifest: Manifest) -> "Tolerance":
        if manifest.precision == "int4":
            return cls(kl=0.3, noise=0.6, embeddings=0.35)
        if manifest.precision != "float32":
            return cls(kl=0.1, noise=0.3, embeddings=0.35)
        return cls.exact(manifest)

    @classmethod
    def exact(cls, manifest: Manifest) -> "Tolerance":
        sees = any(medium.modality == "image" for medium in manifest.media)
        return cls(logit_error=2 * FLOAT_TOLERANCE if sees else FLOAT_TOLERANCE)


@dataclass
class Errors:
    """One entry for each position compared."""

    logit_error: list[float] = field(default_factory=list)
    kl: list[float] = field(default_factory=list)
    noise: list[float] = field(default_factory=list)
    same_top: list[bool] = field(default_factory=list)

    @classmethod
    def between(cls, logits: Tensor, reference: Tensor) -> "Errors":
        """Of logits [positions, vocabulary]. What isn't finite counts as an infinite error."""
        difference, spread = logits - reference, reference.std(-1)
        log_p = reference.log_softmax(-1)
        kl = (log_p.exp() * (log_p - logits.log_softmax(-1))).sum(-1).clamp(min=0)
        return cls(
            logit_error=_listed(difference.abs().amax(-1) / spread),
            kl=_listed(kl),
            noise=_listed(difference.std(-1) / spread),
            same_top=(logits.argmax(-1) == reference.argmax(-1)).tolist(),
        )

    def extend(self, other: "Errors") -> None:
        for measure in fields(self):
            getattr(self, measure.name).extend(getattr(other, measure.name))

    def summary(self) -> Distance:
        return {
            "positions": len(self.kl),
            "max_logit_error": max(self.logit_error),
            "kl": float(np.mean(self.kl)),
            "kl_p99": float(np.percentile(self.kl, 99, method="higher")),
            "noise": float(np.mean(self.noise)),
            "top1": float(np.mean(self.same_top)),
        }

    def first_past(self, tolerance: Tolerance, slack: float = 1) -> int | None:
        """None if these errors are within `tolerance`; otherwise the first position that isn't."""
        if (
            max(self.logit_error) <= tolerance.logit_error
            and np.mean(self.kl) <= tolerance.kl * slack
            and np.mean(self.noise) <= tolerance.noise
        ):
            return None
        is_past = np.greater(self.logit_error, tolerance.logit_error)
        is_past |= np.greater(self.kl, tolerance.kl) | np.greater(self.noise, tolerance.noise)
        return int(is_past.argmax())


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-20))


def _listed(measure: Tensor) -> list[float]:
    return measure.nan_to_num(np.inf, np.inf).tolist()
