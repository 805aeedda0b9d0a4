"""Exceptions for errors that a user can cause and fix."""


class CutlineError(Exception):
    """Unusable input or an invalid option. The message names the file or parameter, and the reason."""


class ImageError(CutlineError):
    """One image cannot be captioned. The other images of the run are unaffected.

    Args:
        name: The image's path, or a placeholder such as `<bytes>` if it is not a file.
        reason: Why the image failed.
    """

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def create_missing_files_error(directory: object, *files: str) -> CutlineError:
    return CutlineError(f"{directory}: incomplete model directory: {', '.join(files)} missing")
