"""Keep the credentials in a URL out of messages and output rows."""

import re

from cutline.errors import CutlineError

_MASK = "***"
# "::" separates the URLs of an fsspec chain.
_PASSWORD = re.compile(r"(://[^/:@\s]*:)(?!:)([^/]+)(?=@)")
_UNENCODED_PASSWORD = re.compile(r"(?<!file)://[^/:@]*:(?!:|\d+/)[^@]*(?:[/?#\[\]]|::)[^@]*@")
_HTTP_TOKEN = re.compile(r"(https?://)[^/:@\s]+(?=@)")
_HTTP_URL = re.compile(r"https?://\S+")
_SECRET_PARAMETER = re.compile(r"([?&][\w-]*(?:key|password|secret|sig|signature|token)=)[^&\s]*", re.I)


def redact_credentials(text: str, url: str = "") -> str:
    """Mask the password, token or signature of each URL in `text`.

    The password of `url` is also masked where `text` quotes that URL without its protocol.
    """
    for _, password in _PASSWORD.findall(url):
        text = text.replace(f":{password}@", f":{_MASK}@")
    if "://" not in text:  # The fast path, since this runs once per input file.
        return text
    text = _PASSWORD.sub(rf"\1{_MASK}", text)
    text = _HTTP_TOKEN.sub(rf"\1{_MASK}", text)
    return _HTTP_URL.sub(lambda match: _SECRET_PARAMETER.sub(rf"\1{_MASK}", match[0]), text)


def check_password_encoding(url: str) -> None:
    """Refuse a password that a URL parser would split, and then quote in errors as a host, port or path."""
    if _UNENCODED_PASSWORD.search(url):
        raise CutlineError(
            f"{url.partition('://')[0]}://{_MASK}: the URL's password contains one of / ? # [ ] or ::. "
            "Percent-encode it, or put it in the file system's fsspec configuration."
        )
