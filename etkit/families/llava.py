"""LLaVA: one square from the middle of a picture."""

from etkit.bundle.manifest import Media
from etkit.families.vision import Vision


class Llava(Vision):
    def media(self) -> Media:
        settings, side = self.processor.image_processor, self.model.config.vision_config.image_size
        blank = self.processor(text=self.processor.image_token, images=self.blank(side, side))
        tokens = list(blank["input_ids"][0]).count(self.model.config.image_token_id)
        rule = (
            {"rule": "crop", "shortest_edge": settings.size["shortest_edge"]}
            if settings.do_center_crop
            else {"rule": "stretch"}
        )
        return self.image_media(side, side, tokens, rule)


FAMILY = Llava
