"""SmolVLM2, which for pictures is Idefics3. Each frame of a video is one tile."""

from num2words import num2words
from transformers.models.smolvlm import processing_smolvlm as phrases

from etkit.capture.families.idefics3 import Idefics3
from etkit.capture.families.vision import filter_of
from etkit.spec.media import Medium, Sampling, Tiling, Video, VideoText


class SmolVLM(Idefics3):
    def thumbnail_token(self) -> str:
        return self.processor.global_image_token

    def pictures(self) -> Medium:
        medium, settings = super().pictures(), self.processor.video_processor
        if settings.num_frames and settings.fps and medium.preparation and medium.preparation["rule"] == "tile":
            medium.video = self._video(medium, medium.preparation)
        return medium

    def _video(self, medium: Medium, rule: Tiling) -> Video:
        settings = self.processor.video_processor
        frame = rule.copy()
        frame.update({"resample": filter_of(settings), "longest_edge": settings.size["longest_edge"], "split": False})
        frame["before_thumbnail"] = ""
        return Video(
            input_name=medium.input_name,
            placeholder_id=medium.placeholder_id,
            sampling=Sampling(rule="floor", per_second=settings.fps, least=1, most=settings.num_frames),
            preparation=frame,
            text=VideoText(
                before=phrases.DEFAULT_VIDEO_INTRO.format(frame_count="{count}", video_duration="{duration}"),
                before_unit=phrases.FRAME_TIMESTAMP_MESSAGE.format(timestamp="{clock}") + medium.before_one_unit,
                after_unit=self.processor.fake_image_token,
                between_units="",
                after=phrases.DEFAULT_MEDIA_OUTTRO,
                counts=[num2words(count) for count in range(1, settings.num_frames + 1)],
            ),
        )


FAMILY = SmolVLM
