"""A checkpoint's tokenizer, or for a model with an encoder its processor."""

import copy
from typing import Any

from tokenizers import normalizers
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from etkit.checkpoint.parts import Loading, Parts
from etkit.checkpoint.source import Source
from etkit.errors import EtkitError, UsageError, first_line, require_type
from etkit.spec.tasks import GENERATION

_JSON_FILES = ("tokenizer.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
_SAVE_IT = "Save the model's tokenizer or processor into the same folder."


def given_processor(processor: Any, loading: Loading) -> Any:
    """A copy of what the caller passed."""
    if loading.has_encoders:
        require_type("processor", processor, ProcessorMixin, "the model's AutoProcessor, since it has an encoder")
    elif isinstance(processor, ProcessorMixin):
        processor = processor.tokenizer
    else:
        require_type("processor", processor, PreTrainedTokenizerBase, "the model's tokenizer")
    return without_lengths(copy.deepcopy(processor))


def without_lengths(processor: Any) -> Any:
    """A tokenizer keeps how its last call padded and cut, and a processor then does the same to sounds."""
    tokenizer = processor.tokenizer if isinstance(processor, ProcessorMixin) else None
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
        for key in ("max_length", "pad_to_multiple_of"):
            processor.tokenizer.init_kwargs.pop(key, None)
    return processor


def read_processor(parts: Parts, config: Any) -> Any:
    processor = without_lengths(_from_folders(parts, config))
    if parts.sentences and parts.sentences.is_lowercased:
        backend = processor.backend_tokenizer
        if not backend.normalizer or backend.normalizer.normalize_str("A") != backend.normalizer.normalize_str("a"):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return processor


def _from_folders(parts: Parts, config: Any) -> Any:
    """What an adapter's folder has takes the place of its base's: all of it, its tokenizer, or only its template."""

    def load(loader: Any, source: Source) -> Any:
        if not source.has_tokenizer():
            raise UsageError(f"{source.name} has no tokenizer.", _SAVE_IT)
        try:
            return loader.from_pretrained(source.folder, config=config, trust_remote_code=parts.trust_remote_code)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            for name in _JSON_FILES:
                if source.files([name]):
                    source.read_json(name)  # names the one that is damaged
            remedy = "Install that package." if isinstance(error, ImportError) else _SAVE_IT
            if loader is AutoProcessor and parts.loading.task == GENERATION:
                remedy += " For its text model alone, try --encoders none."
            cause = f"Can't load the tokenizer or processor of {source.name}: {first_line(error)}."
            raise EtkitError(cause, remedy) from error

    named, has_encoder = parts.named, parts.loading.has_encoders
    loader = AutoProcessor if has_encoder else AutoTokenizer
    has_it_all = named.has_tokenizer() and (not has_encoder or named.files(["*processor_config.json"]))
    if parts.base is None or has_it_all:
        return load(loader, named)
    processor = load(loader, parts.base)
    template = named.folder / "chat_template.jinja"
    if named.has_tokenizer():
        before, processor.tokenizer = processor.tokenizer, load(AutoTokenizer, named)
        # A tokenizer may carry a template for text alone. Only one that was changed in training counts.
        if processor.tokenizer.chat_template not in (None, before.chat_template):
            processor.chat_template = processor.tokenizer.chat_template
    elif template.is_file():
        processor.chat_template = template.read_text(encoding="utf-8-sig")
    return processor
