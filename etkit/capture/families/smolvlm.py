"""SmolVLM2, which for pictures is Idefics3."""

from etkit.capture.families.idefics3 import Idefics3


class SmolVLM(Idefics3):
    def thumbnail_token(self) -> str:
        return self.processor.global_image_token


FAMILY = SmolVLM
