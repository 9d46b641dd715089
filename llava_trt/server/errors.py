"""Every failure as an HTTP status and an error in OpenAI's shape."""

import logging
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from llava_trt.errors import EngineError, UserError
from llava_trt.server.schema import UNSUPPORTED

logger = logging.getLogger(__name__)

MAX_MESSAGE_LENGTH = 600
# Messages may quote a piece of the request, and an image can be put in any field.
_BASE64_RUN = re.compile(r"(?<=base64,)[\w+/=%-]{8,}|[A-Za-z0-9+/=]{64,}")
_TOO_LONG = re.compile(r"The prompt has .* this model (?:can )?hold")
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status_code, "server_error" if self.status_code >= 500 else "invalid_request_error")
        param = self.param and _without_data(self.param)
        detail = ErrorDetail(message=_without_data(self.detail), type=kind, param=param, code=self.code)
        return ErrorBody(error=detail).model_dump()

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status_code, self.headers)


def to_api_error(error: BaseException) -> ApiError:
    """What the client is told. A failure that is not the client's is also logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}. See /docs for the routes.", headers=error.headers)
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors(), error.body)
    if isinstance(error, EngineError):
        logger.error("%s", error)
        return ApiError(500, str(error), code="engine_error")
    if isinstance(error, UserError):
        return ApiError(400, str(error), code="context_length_exceeded" if _TOO_LONG.match(str(error)) else None)
    # An exception's own message may quote the prompt, so only its type and its place are logged.
    logger.error("%s in a request:", type(error).__name__)
    for line in "".join(traceback.format_tb(error.__traceback__)).splitlines():
        logger.error("%s", line)
    return ApiError(500, "The server failed on this request. Its log shows where.")


def _invalid(problems: Sequence[Mapping[str, Any]], body: object) -> ApiError:
    if not isinstance(body, dict):
        return ApiError(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    # Of the alternatives that a field allows, the one that got furthest is the one that the client meant.
    problem = max(problems, key=lambda problem: len(problem["loc"]))
    param = _field_path(problem["loc"][1:], body, missing=problem["type"] == "missing")
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    if problem["type"] == UNSUPPORTED:
        return ApiError(400, f"{param} {problem['msg']}. Leave it out.", param, "unsupported_parameter")
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"Invalid {param or 'request'}: {reason}.", param or None)


def _field_path(location: Sequence[str | int], value: Any, missing: bool) -> str:
    """`messages[0].content`: pydantic's location without the names of the alternatives that it tried."""
    path = ""
    for depth, step in enumerate(location, 1):
        if isinstance(step, int) and isinstance(value, list):
            path, value = f"{path}[{step}]", value[step]
        elif missing and depth == len(location):
            path = f"{path}.{step}"
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step}", value[step]
    return path.lstrip(".")


def _without_data(text: str) -> str:
    return _BASE64_RUN.sub("...", text[:MAX_MESSAGE_LENGTH])
