"""The result of captioning one image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Caption:
    """A generated caption, or the error for an image that could not be captioned.

    Args:
        text: The caption.
        logprob: The natural log of the caption's probability. None if no language model generated it.
        score: The ranking score: the length-normalized `logprob`, unless the model defines another.
        cut_off: Whether generation reached the length limit before the end-of-sequence token.
        alternatives: The next best captions, if more than one was requested.
        file: The image's path, if it is a file.
        error: Why the image has no caption. `text` is then empty.
        keyword: The proposed keyword or detected object that the caption was generated for.
        box: The region that the caption describes, as (left, top, width, height) in pixels.
        regions: The captions of the image's regions.
        size: The image's (width, height) in pixels, if there are boxes.
    """

    text: str = ""
    logprob: float | None = None
    score: float | None = None
    cut_off: bool = False
    alternatives: tuple["Caption", ...] = ()
    file: Path | None = None
    error: str | None = None
    keyword: str | None = None
    box: tuple[int, ...] | None = None
    regions: tuple["Caption", ...] = ()
    size: tuple[int, int] | None = None

    def __str__(self) -> str:
        return self.text

    def to_row(self) -> dict[str, Any]:
        """Return the caption as a JSON object, without the fields that do not apply."""
        row: dict[str, Any] = {} if self.file is None else {"file": str(self.file)}
        if self.error is not None:
            return row | {"error": self.error}
        row |= {"caption": self.text, "logprob": self.logprob, "score": self.score}
        if self.cut_off:
            row["cut_off"] = True
        for name, value in (("keyword", self.keyword), ("box", self.box), ("size", self.size)):
            if value:
                row[name] = value
        for name, captions in (("alternatives", self.alternatives), ("regions", self.regions)):
            if captions:
                row[name] = [caption.to_row() for caption in captions]
        return row

    @classmethod
    def from_row(cls, row: dict[str, Any], file: Path | None = None) -> "Caption":
        """Return the caption that `to_row` serialized.

        Args:
            row: The JSON object. Its "file" key is ignored.
            file: The image's path.
        """
        if "error" in row:
            return cls(file=file, error=row["error"])
        return cls(
            text=row["caption"],
            logprob=row["logprob"],
            score=row["score"],
            cut_off="cut_off" in row,
            alternatives=tuple(map(cls.from_row, row.get("alternatives", ()))),
            file=file,
            keyword=row.get("keyword"),
            box=tuple(row["box"]) if "box" in row else None,
            regions=tuple(map(cls.from_row, row.get("regions", ()))),
            size=tuple(row["size"]) if "size" in row else None,
        )

    def get_numbered_boxes(self) -> list[tuple[str, list[float]]]:
        """Return (label, normalized [left, top, right, bottom]) for each region, or else for `box`."""
        image_width, image_height = self.size or (1, 1)
        boxes = [caption.box for caption in self.regions or [self] if caption.box]
        return [
            (
                str(number),
                [
                    left / image_width,
                    top / image_height,
                    (left + width) / image_width,
                    (top + height) / image_height,
                ],
            )
            for number, (left, top, width, height) in enumerate(boxes, start=1)
        ]
