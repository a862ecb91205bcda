"""The modules of an embedder that follow its transformer, as layers that can be traced."""

from typing import Any

import torch
from torch import Tensor, nn

from etkit.checkpoint.sentences import Sentences, Step
from etkit.checkpoint.source import WEIGHT_FILES
from etkit.checkpoint.weights import attach, file_readers
from etkit.errors import SAVE_AGAIN, EtkitError, UnsupportedError

# Older files have a flag for each, and join their results in this order.
_MODES = {
    "cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken",
}  # fmt: skip
_NEARLY_ZERO, _HIDDEN = 1e-9, 1e30
_WITHOUT_IT = "Save the embedder without that module."


class Head(nn.Module):
    """From the tokens' states to one embedding."""

    def __init__(self, sentences: Sentences, dtype: torch.dtype) -> None:
        super().__init__()
        pooling, *others = (step for step in sentences.steps if step.kind != "Dropout")
        self.modes = _modes(pooling.config)
        self.pools_prompt = bool(pooling.config.get("include_prompt", True))
        self.layers = nn.Sequential(*(_layer(step, dtype) for step in others))
        self.kept = sentences.kept_dimensions
        self.is_normalized = bool(others) and others[-1].kind == "Normalize" and not self.kept

    def forward(self, states: Tensor, is_seen: Tensor, is_pooled: Tensor) -> Tensor:
        """`states` is [1, L, width]. The other two are [1, L], of ones and zeros."""
        pooled = torch.cat([_pooled(mode, states.float(), is_seen, is_pooled) for mode in self.modes], -1)
        return self.layers(pooled.to(states.dtype))[:, : self.kept].float()


def _modes(config: dict[str, Any]) -> list[str]:
    flagged = [mode for mode, flag in _MODES.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else list(named)
    for mode in modes:
        if mode not in _MODES:
            raise UnsupportedError(f"etkit doesn't know the pooling '{mode}'.", f"It knows {', '.join(_MODES)}.")
    return modes


def _pooled(mode: str, states: Tensor, is_seen: Tensor, is_pooled: Tensor) -> Tensor:
    if mode == "max":
        return (states + ((is_pooled - 1) * _HIDDEN)[..., None]).amax(1)
    weights = is_pooled
    if mode == "weightedmean":
        weights = is_pooled * is_seen.cumsum(1)
    elif mode == "lasttoken":
        weights = is_pooled * (is_pooled.cumsum(1) == is_pooled.sum(1, keepdim=True)).float()
    elif mode == "cls":  # where nothing is pooled, it is the very first token
        weights = _first(is_pooled) + _first(is_seen) * (10 * _NEARLY_ZERO)
    total = weights[:, None].sum(-1, keepdim=True).clamp(min=_NEARLY_ZERO)
    return (weights[:, None] @ states / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total))[:, 0]


def _first(marks: Tensor) -> Tensor:
    return marks * (marks.cumsum(1) == 1).float()


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result = self.activation(self.linear(x))
        return result + self.residual(x) if self.residual else result


class _LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class _Normalize(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return x / x.float().square().sum(-1, keepdim=True).sqrt().clamp(min=1e-12).to(x.dtype)


def _activation(name: str) -> nn.Module:
    kind = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not isinstance(kind, type):
        raise UnsupportedError(f"A Dense module has the activation {name}, which is not one of torch's.", _WITHOUT_IT)
    return kind()


def _layer(step: Step, dtype: torch.dtype) -> nn.Module:
    place = f"The module {step.source.folder.name} of {step.source.name}"
    kinds = {"Dense": _Dense, "LayerNorm": _LayerNorm, "Normalize": _Normalize}
    ends = {step.config.get(f"module_{end}_name") for end in ("input", "output")}
    if step.kind not in kinds or not ends <= {None, "sentence_embedding"}:
        raise UnsupportedError(f"{place} doesn't work on the pooled embedding.", _WITHOUT_IT)
    try:
        layer = kinds[step.kind](step.config)
    except (KeyError, TypeError) as error:
        raise EtkitError(f"{place} has a damaged config.json.", SAVE_AGAIN) from error
    if wanted := {name: weight.shape for name, weight in layer.named_parameters()}:
        readers = {key: read for file in step.source.files(WEIGHT_FILES) for key, read in file_readers(file).items()}
        if wanted != {key: read().shape for key, read in readers.items()}:
            raise EtkitError(f"{place} lacks the weights that its config asks for.", SAVE_AGAIN)
        attach(layer, readers, dtype)
    return layer
