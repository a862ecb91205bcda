"""A bundle with two encoders. No shipped family has two, so LLaVA's stand-in is given one for sounds here."""

import pytest
import torch
from helpers import token_ids

import etkit
from etkit.backends import chosen_by
from etkit.bundle import contents
from etkit.capture.families import known_loading
from etkit.capture.families.base import Encoder, Function
from etkit.capture.families.llava import Llava
from etkit.capture.methods import trace_methods
from etkit.checkpoint.model import open_checkpoint
from etkit.checkpoint.parts import find_parts
from etkit.graph.ir import TensorType
from etkit.inputs.prompts import Prompter
from etkit.quantize.plan import Plan
from etkit.spec.media import Audio, Medium
from etkit.spec.recipe import Recipe

pytestmark = pytest.mark.quick

SOUND_ID, SOUND_TOKENS = 11, 5
EAR = 0.1 * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


class Hearing(Llava):
    def encoders(self, context):
        medium = Medium(
            modality="audio",
            input_name="input_features",
            placeholder_id=SOUND_ID,
            unit_shape=(1, SOUND_TOKENS, 8),
            tokens_per_unit=SOUND_TOKENS,
            audio=Audio(sample_rate=40, unit_seconds=1, max_seconds=1),
        )
        frames = Function(lambda samples: samples.reshape(1, -1, 8) * 2, TensorType((40,), torch.float32))
        return [*super().encoders(context), Encoder(medium, lambda unit: unit @ EAR, frames)]


def written(source, folder, **options):
    """The exporter's steps, without those that would ask LLaVA's processor for a sound."""
    recipe = Recipe(quantize="none", context=128, chunk=16, **options)
    checkpoint = open_checkpoint(find_parts(str(source), known_loading), None, torch.float32)
    family, backend = Hearing(checkpoint.model, checkpoint.processor, recipe), chosen_by(recipe)
    methods = trace_methods(family, len(checkpoint.tokenizer))
    plan = Plan(recipe, methods.decoder.values(), methods.encoders.values(), folder)
    prompter = Prompter(checkpoint.processor, methods.media, 128)
    manifest = contents.begin(folder, checkpoint, family, methods, plan, prompter, backend)
    backend.write(folder, methods, plan, manifest, checkpoint.tokenizer)
    contents.seal(folder, manifest)
    return etkit.load(folder)


@pytest.mark.parametrize("options", [{}, {"split": True}, {"backend": "pt2"}], ids=str)
def test_a_sound_a_picture_and_a_sound(options, standin, original, tmp_path):
    model, reference = written(standin("llava"), tmp_path, **options), original("llava")
    pictures, sounds = model.manifest.media
    sound, picture = torch.full((1, SOUND_TOKENS), SOUND_ID), torch.full((1, 16), pictures.placeholder_id)
    ids = torch.cat([token_ids(13), sound, token_ids(2, 1), picture, sound, token_ids(4, 2)], 1)
    torch.manual_seed(0)
    media = {"pixel_values": torch.randn(pictures.unit_shape), "input_features": torch.randn(2, SOUND_TOKENS, 8)}
    found = model.generate(ids, **media, max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits[0]

    embeddings = reference.get_input_embeddings()(ids).detach()
    embeddings[ids == SOUND_ID] = (media["input_features"] @ EAR).flatten(0, 1)
    expected = reference(inputs_embeds=embeddings, pixel_values=media["pixel_values"]).logits[:, -1]
    assert (found - expected).abs().max() < 1e-3 * expected.std()
    if not options:
        assert (pictures.preprocessor, sounds.preprocessor) == ("image_preprocessor.pte", "audio_preprocessor.pte")
        assert {pictures.preprocessor, sounds.preprocessor} < set(model.manifest.files)
    with pytest.raises(etkit.UsageError, match="10 audio placeholders"):
        model.generate(ids, pixel_values=media["pixel_values"])
