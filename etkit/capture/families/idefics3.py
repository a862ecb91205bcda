"""SmolVLM and Idefics3: a picture becomes a grid of square tiles and a thumbnail."""

from torch import Tensor

from etkit.capture.families.vision import Vision
from etkit.errors import UnsupportedError
from etkit.spec.media import Medium, Tiling


class Idefics3(Vision):
    def pictures(self) -> Medium:
        processor, settings = self.processor, self.processor.image_processor
        side = settings.max_image_size["longest_edge"]
        if not settings.do_resize:
            raise UnsupportedError(
                "This processor doesn't resize, so its tiles have no fixed size.", "Set its `do_resize`."
            )
        rule = Tiling(
            rule="tile",
            resample=self.resample,
            longest_edge=settings.size["longest_edge"],
            split=settings.do_image_splitting,
            before_tile=processor.fake_image_token + "<row_{row}_col_{column}>",
            after_row="\n",
            after_tiles="\n",
            before_thumbnail=processor.fake_image_token + self.thumbnail_token(),
        )
        return self.tiles(side, side, processor.image_seq_len, rule)

    def thumbnail_token(self) -> str:
        return self.processor.global_image_tag

    def encode(self, unit: Tensor) -> Tensor:
        # `get_image_features` drops padding by looking at pixel values, which a graph can't do.
        return self.model.model.connector(self.model.model.vision_model(unit).last_hidden_state)


FAMILY = Idefics3
