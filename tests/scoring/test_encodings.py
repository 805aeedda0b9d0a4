import io

import pytest
from PIL import Image

from cutline.data.readers.captions import ParseError
from cutline.data.readers.text_io import decode_text

WESTERN_TEXTS = ["Café", "Mémé", "Été", "é", "Größe", "¿Qué?", "20°C", "Un garçon mange une crêpe à 5 €.", ""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_decode_reads_short_texts(encoding):
    assert [decode_text(text.encode(encoding)) for text in WESTERN_TEXTS] == WESTERN_TEXTS


@pytest.mark.parametrize("text", ["★☆★ ♥", "→é←", "🐶🐶", "Ã©", "\x1b[0m é", "猫", "charset=cp1252 é"])
def test_decode_never_reinterprets_valid_utf8(text):
    assert decode_text(text.encode()) == text


def test_decode_converts_line_endings():
    assert decode_text("\ufeffé\r\nb\rc\n".encode("utf-16-be")) == "é\nb\nc\n"


@pytest.mark.parametrize("row_count", [2, 200])
@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("gbk", "两个孩子在公园里踢足球"),
        ("cp932", "猫がソファに座っている。"),
        ("cp949", "고양이가 소파에 앉아 있다."),
        ("cp1251", "Двое детей играют в футбол в парке."),
    ],
)
def test_decode_refuses_other_scripts(encoding, caption, row_count):
    with pytest.raises(ParseError, match="another encoding"):
        decode_text(f"a.jpg,{caption}\n".encode(encoding) * row_count)


@pytest.mark.parametrize("text", ["Un élève à côté du château. " * 9, "\ufeff" + "A dog runs. " * 50])
def test_decode_refuses_damaged_utf8(text):
    with pytest.raises(ParseError, match=r"damaged|invalid bytes"):
        decode_text(text.encode() + b"\xe9.")


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP"])
def test_decode_refuses_binary_data(image_format):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, image_format)
    with pytest.raises(ParseError, match="not UTF-8"):
        decode_text(file.getvalue())


def test_decode_refuses_utf_8_with_one_invalid_byte():
    content = "Un garçon joue près de la rivière avec son chien, un jour d'été.".encode()
    with pytest.raises(ParseError, match=r"damaged|invalid bytes"):
        decode_text(content + b" Caf\xe9")
