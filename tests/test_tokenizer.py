"""The file that a bundle names gives transformers' ids in ExecuTorch's C++ tokenizer."""

import unicodedata

import pytest
import tokenizers
import transformers
from standin_processors import make_tokenizer
from tokenizers import decoders, models, normalizers, pre_tokenizers

from etkit.bundle.tokenizer import SAMPLES, device_ids, device_tokenizer

pytestmark = pytest.mark.quick

TEXT = "Crème brûlée, パンダ, 한글 e\u0301     a\n\n\n\n\nt"


def sentencepiece_like(normalizer, pre_tokenizer):
    """BPE with byte fallback, as Llama 2, Mistral and Gemma have it."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Aaeint", "▁a", "▁t", "in", "▁A", "▁▁"]
    merges = [("▁", "a"), ("▁", "t"), ("i", "n"), ("▁", "A"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    )
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")


def with_normalizer(normalizer):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tokenizer


def with_added_runs():
    """Runs of spaces and of newlines are added tokens, as in Gemma 3's."""
    tokenizer = TOKENIZERS["gemma"]()
    tokenizer.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in ("▁▁", "\n", "\n\n", "\n\n\n")])
    return tokenizer


TOKENIZERS = {
    "gemma 3": with_added_runs,
    "nfc": lambda: with_normalizer(normalizers.NFC()),
    "metaspace": lambda: sentencepiece_like(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "splitting metaspace": lambda: sentencepiece_like(None, pre_tokenizers.Metaspace(prepend_scheme="always")),
    "prepend": lambda: sentencepiece_like(
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None
    ),
    "gemma": lambda: sentencepiece_like(
        normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")
    ),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_named_file_gives_transformers_ids(name, tmp_path):
    tokenizer = TOKENIZERS[name]()
    tokenizer.save_pretrained(tmp_path)
    before, facts = (tmp_path / "tokenizer.json").read_bytes(), device_tokenizer(tmp_path, tokenizer, [])
    assert facts.file, facts.notes
    text = unicodedata.normalize(facts.normalize, TEXT) if facts.normalize else TEXT
    lead = "" if name in ("nfc", "gemma", "gemma 3") else " "
    assert device_ids(tmp_path / facts.file, [lead + text]) == [tokenizer.encode(TEXT, add_special_tokens=False)]
    assert (tmp_path / "tokenizer.json").read_bytes() == before


def test_the_original_nfc_file_is_wrong_on_a_device(tmp_path):
    tokenizer = TOKENIZERS["nfc"]()
    tokenizer.save_pretrained(tmp_path)
    assert device_ids(tmp_path / "tokenizer.json", SAMPLES) != tokenizer(SAMPLES, add_special_tokens=False).input_ids


def test_num_bos_cannot_double_the_bos(bundle):
    from pytorch_tokenizers import CppHFTokenizer

    tokenizer = CppHFTokenizer()
    tokenizer.load(str(bundle("llama3") / "device_tokenizer.json"))
    assert tokenizer.encode("<bos>Hi", 1, 0).count(1) == 1


def test_what_cannot_be_repaired_is_not_offered(tmp_path):
    tokenizer = with_normalizer(normalizers.StripAccents())
    tokenizer.save_pretrained(tmp_path)
    facts = device_tokenizer(tmp_path, tokenizer, [])
    assert facts.file is None and "tokenizer of its own" in facts.notes[0]
