"""LLaVA: one square from the middle of a picture."""

from etkit.capture.families.vision import Vision
from etkit.spec.media import Crop, Medium


class Llava(Vision):
    def pictures(self) -> Medium:
        settings, side = self.processor.image_processor, self.model.config.vision_config.image_size
        blank = self.processor(text=self.processor.image_token, images=self.blank(side, side))
        tokens = list(blank["input_ids"][0]).count(self.model.config.image_token_id)
        if not settings.do_center_crop:
            return self.tiles(side, side, tokens)
        rule = Crop(rule="crop", resample=self.resample, shortest_edge=settings.size["shortest_edge"])
        return self.tiles(side, side, tokens, rule)


FAMILY = Llava
