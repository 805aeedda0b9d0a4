"""A self-contained HTML page of thumbnails and captions."""

import base64
import io
from collections.abc import Sequence
from html import escape

from PIL import Image

from cutline.data.caption import Caption
from cutline.data.images import load_image
from cutline.data.writers.drawing import draw_boxes
from cutline.data.writers.reports import ResultWriter
from cutline.errors import ImageError

_THUMBNAIL_SIZE = 320


_HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  :root { color-scheme: light dark; font: 16px/1.4 system-ui, sans-serif; }
  body { margin: 2rem; }
  main { display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 2rem 1.5rem; }
  figure, p { margin: 0 0 .4rem; overflow-wrap: anywhere; }
  img { width: 100%; height: 220px; object-fit: contain; background: #8882; }
  p { white-space: pre-line; }
  small, .alternative { opacity: .75; }
  .error { border-left: 4px solid #d33; padding-left: .6rem; }
</style>
"""


def render_page_header(title: str, notes: Sequence[str]) -> str:
    """Return the HTML up to and including the opening `<main>` tag."""
    paragraphs = "".join(f"<p>{escape(note)}</p>\n" for note in notes)
    return f"{_HTML_HEAD}<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>\n{paragraphs}<main>\n"


def to_data_uri(image: Image.Image) -> str:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


class HtmlWriter(ResultWriter):
    header = render_page_header("Captions", ["Captions by a model are drafts and can be wrong."])
    footer = "</main>\n</html>\n"

    def format_entry(self, caption: Caption) -> str:
        if caption.error:
            lines = [f'<p class="error">{escape(caption.error)}</p>']
        else:
            lines = [_render_caption(caption, "best")]
        lines += [_render_caption(alternative, "alternative") for alternative in caption.alternatives]
        if caption.regions:
            items = "".join(f"<li>{escape(region.text)}</li>" for region in caption.regions)
            lines.append(f"<ol>{items}</ol>")
        lines.append(f"<small>{escape(str(caption.file))}</small>")
        return f"<figure>{_render_thumbnail(caption)}<figcaption>{''.join(lines)}</figcaption></figure>\n"


def _render_caption(caption: Caption, css_class: str) -> str:
    keyword = f"<b>{escape(caption.keyword)}:</b> " if caption.keyword else ""
    ellipsis = "&hellip;" if caption.cut_off else ""
    return f'<p class="{css_class}">{keyword}{escape(caption.text)}{ellipsis}</p>'


def _render_thumbnail(caption: Caption) -> str:
    try:
        image = load_image(caption.file or b"", _THUMBNAIL_SIZE)
    except ImageError:
        return ""
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    draw_boxes(image, caption.get_numbered_boxes())
    return f'<img src="{to_data_uri(image)}" alt="{escape(caption.text)}" loading="lazy">'
