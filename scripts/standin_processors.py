"""Real processors for the stand-ins, around a small tokenizer that is trained on the spot."""

import functools
import importlib.resources
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

_MEDIA_TOKENS = [
    "<image>", "<start_of_image>", "<end_of_image>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>",
    "<|vision_end|>", "<|audio|>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]  # fmt: skip
_TEMPLATE = (
    "<bos>{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else MEDIA[part.type] }}{% endfor %}{% endif %}"
    "<eos>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_TEKKEN_TOKENS = {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}


@functools.cache
def _trained() -> str:
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<bos>", "<eos>", "<turn>", *_MEDIA_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = importlib.resources.files("etkit.quantize").joinpath("calibration.toml").read_text(encoding="utf-8")
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return tokenizer.to_str()


def make_tokenizer(placeholder: str = "<image>", others: dict[str, str] | None = None, **extra_tokens: str) -> Any:
    """Its template writes `placeholder`, made of `_MEDIA_TOKENS`, for each part whose type isn't among `others`."""
    placeholders = dict.fromkeys(["image", "audio", "video"], placeholder) | (others or {})
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizers.Tokenizer.from_str(_trained()),
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template=_TEMPLATE.replace("MEDIA", json.dumps(placeholders)),
        extra_special_tokens=extra_tokens,
    )


def make_processor(config: Any, folder: Path) -> Any:
    """The processor for `config`, whose placeholder ids it sets."""
    make = _PROCESSORS.get(config.model_type)
    return make(config, folder) if make else make_tokenizer()


def _idefics3(config: Any, folder: Path) -> Any:
    tokenizer, side = make_tokenizer(), config.vision_config.image_size
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side})
    tokens = (side // config.vision_config.patch_size // config.scale_factor) ** 2
    return transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=tokens, chat_template=tokenizer.chat_template
    )


def _gemma3(config: Any, folder: Path) -> Any:
    tokenizer = make_tokenizer(
        "<start_of_image>", image_token="<image>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    config.image_token_id, side = tokenizer.image_token_id, config.vision_config.image_size
    images = transformers.Gemma3ImageProcessor(size={"height": side, "width": side})
    return transformers.Gemma3Processor(
        images, tokenizer, tokenizer.chat_template, image_seq_length=config.mm_tokens_per_image
    )


def _llava(config: Any, folder: Path) -> Any:
    tokenizer, side = make_tokenizer("<image>\n"), config.vision_config.image_size
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    return transformers.LlavaProcessor(
        images,
        tokenizer,
        config.vision_config.patch_size,
        "default",
        tokenizer.chat_template,
        num_additional_image_tokens=1,
    )


def _qwen3_vl(config: Any, folder: Path) -> Any:
    video = {"video": "<|vision_start|><|video_pad|><|vision_end|>"}
    tokenizer = make_tokenizer("<|vision_start|><|image_pad|><|vision_end|>", video)
    ids = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    config.image_token_id, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id = ids
    shared = {"patch_size": config.vision_config.patch_size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 65536, "longest_edge": 16777216}, **shared)
    videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824}, **shared)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template)


def _smolvlm(config: Any, folder: Path) -> Any:
    pictures, side = _idefics3(config, folder), {"longest_edge": config.vision_config.image_size}
    images = transformers.SmolVLMImageProcessor(size=dict(pictures.image_processor.size), max_image_size=side)
    sampling = {"fps": 1, "max_frames": 64, "video_size": side}
    videos = transformers.SmolVLMVideoProcessor(max_image_size=side, video_sampling=sampling)
    tokenizer = make_tokenizer(others={"video": "<video>"})
    return transformers.SmolVLMProcessor(images, tokenizer, videos, pictures.image_seq_len, tokenizer.chat_template)


def _gemma4(config: Any, folder: Path) -> Any:
    tokenizer = make_tokenizer(
        others={"audio": "<|audio|>", "video": "<|video|>"},
        image_token="<image>", boi_token="<start_of_image>", eoi_token="<end_of_image>",
        audio_token="<|audio|>", boa_token="<|vision_start|>", eoa_token="<|vision_end|>",
    )  # fmt: skip
    parts = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4ImageProcessor(), tokenizer
    processor = transformers.Gemma4Processor(*parts, transformers.Gemma4VideoProcessor(), tokenizer.chat_template)
    for name in ("image_token_id", "audio_token_id", "video_token_id"):
        setattr(config, name, getattr(processor, name))
    return processor


def _lfm2_vl(config: Any, folder: Path) -> Any:
    tokenizer = make_tokenizer(
        image_start_token="<start_of_image>", image_end_token="<end_of_image>", image_thumbnail_token="<global-img>"
    )
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    return transformers.Lfm2VlProcessor(transformers.Lfm2VlImageProcessor(), tokenizer, tokenizer.chat_template)


def _granite_speech(config: Any, folder: Path) -> Any:
    tokenizer = make_tokenizer()
    config.audio_token_id = tokenizer.convert_tokens_to_ids("<|audio|>")
    return transformers.GraniteSpeechProcessor(transformers.GraniteSpeechFeatureExtractor(), tokenizer)


def _voxtral(config: Any, folder: Path) -> Any:
    from mistral_common.tokens.tokenizers.base import SpecialTokens
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    fields = json.loads(importlib.resources.files("mistral_common").joinpath("data/tekken_240911.json").read_bytes())
    names = {
        token["rank"]: SpecialTokens(token["token_str"]).value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS
    } | _TEKKEN_TOKENS
    size = config.text_config.vocab_size
    fields["config"] |= {"version": "v7", "default_vocab_size": size, "num_vocab_tokens": size}
    fields["vocab"] = fields["vocab"][:size]
    fields["special_tokens"] = [
        {"rank": rank, "token_str": names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True} for rank in range(1000)
    ]
    spectrogram = {"num_mel_bins": config.audio_config.num_mel_bins, "hop_length": 160, "window_size": 400}
    fields["audio"] = {
        "sampling_rate": 16000,
        "frame_rate": 12.5,
        "chunk_length_s": 30.0,
        "audio_encoding_config": spectrogram,
    }
    fields.pop("multimodal", None), fields.pop("image", None)
    (folder / "tekken.json").write_text(json.dumps(fields))
    features = transformers.WhisperFeatureExtractor(feature_size=config.audio_config.num_mel_bins)
    return transformers.VoxtralProcessor(features, transformers.MistralCommonBackend.from_pretrained(folder))


_PROCESSORS = {
    "idefics3": _idefics3, "gemma3": _gemma3, "llava": _llava, "qwen3_vl": _qwen3_vl, "granite_speech": _granite_speech,
    "voxtral": _voxtral, "qwen3_5": _qwen3_vl, "smolvlm": _smolvlm, "gemma4": _gemma4, "lfm2_vl": _lfm2_vl,
}  # fmt: skip
