"""The rating page and its endpoints. No response contains a system name, a file name or a result."""

import logging
import unicodedata
from pathlib import Path
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.staticfiles import StaticFiles

from cutline.apps import http
from cutline.apps.human_eval import store
from cutline.apps.human_eval.assignment import (
    Assignment,
    RaterProgress,
    get_next_assignment,
    get_rater_progress,
    save_answer,
)
from cutline.errors import CutlineError

log = logging.getLogger(__name__)

_MAX_ID = 2**63 - 1

RaterName = Annotated[str, Body(embed=True, max_length=80)]
PositiveInt64 = Annotated[int, Body(ge=1, le=_MAX_ID, strict=True)]


def create_rating_app(study_path: Path, access_policy: http.AccessPolicy) -> FastAPI:
    store.check_writable(study_path)
    app = http.create_secured_app(access_policy, max_body_bytes=10_000, openapi_url=None)

    @app.exception_handler(store.StudyFileError)
    def handle_study_file_error(_: Request, error: store.StudyFileError) -> Response:
        log.error("%s", error)
        return http.create_error_response(503, "the study's database is locked or unavailable")

    @app.post("/progress")
    def get_progress(rater: RaterName) -> RaterProgress:
        return get_rater_progress(study_path, _normalize_rater_name(rater))

    @app.post("/next")
    def get_assignment(rater: RaterName) -> Assignment | None:
        return get_next_assignment(study_path, _normalize_rater_name(rater))

    @app.post("/answer")
    def submit_answer(
        rater: RaterName, assignment_id: PositiveInt64, choice: PositiveInt64
    ) -> Assignment | None:
        if not save_answer(study_path, _normalize_rater_name(rater), assignment_id, choice):
            raise HTTPException(404, "the study has no such question or choice for this rater")
        return get_assignment(rater)

    @app.get("/images/{image_id}")
    def get_image(image_id: int, digest: str | None = None) -> Response:
        jpeg = store.read_jpeg(study_path, image_id) if 0 < image_id <= _MAX_ID else None
        if not jpeg:
            raise HTTPException(404, "the study has no such image")
        if digest not in (None, store.compute_image_digest(jpeg)):
            raise HTTPException(404, "the image with this digest belongs to another study")
        return Response(jpeg, media_type="image/jpeg")

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _normalize_rater_name(raw_name: str) -> str:
    """Ignore case and extra whitespace, which phone keyboards add, so that they do not create a new rater."""
    name = " ".join(unicodedata.normalize("NFKC", raw_name).casefold().split())
    if not name:
        raise CutlineError("the rater's name must not be empty")
    return name
