"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from llava_trt import __version__
from llava_trt.engine.model import Model
from llava_trt.server.errors import ErrorBody, to_api_error
from llava_trt.server.gate import TICKET, Gate
from llava_trt.server.limits import parse_body
from llava_trt.server.options import ServeOptions
from llava_trt.server.schema import ChatRequest, CompletionRequest
from llava_trt.server.service import Service

_PAGE = {
    "/": ("index.html", "html"),
    "/chat.js": ("chat.js", "javascript"),
    "/pictures.js": ("pictures.js", "javascript"),
    "/chat.css": ("chat.css", "css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_ERROR: dict[str, Any] = {"model": ErrorBody, "description": "An error, in OpenAI's shape."}
_REPLY: dict[int | str, dict[str, Any]] = {
    200: {"description": "OpenAI's object, or its chunks as events.", "content": {"text/event-stream": {}}}
}


def create_app(model: Model, options: ServeOptions) -> FastAPI:
    """The ASGI app that serves a model. The caller closes the model once the app has shut down."""
    service = Service(model, options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.close)

    app = FastAPIOffline(
        title="llava-trt",
        version=__version__,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        lifespan=lifespan,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _error_response),
    )
    app.add_middleware(Gate, options=options, slots=service.slots, metrics=service.metrics)
    # The gate checks the key. This only gives the OpenAPI page a place to type it.
    key = [] if options.api_key is None else [Depends(HTTPBearer(auto_error=False))]
    app.include_router(_openai_routes(service), dependencies=key, responses={"4XX": _ERROR, "5XX": _ERROR})
    app.include_router(_operator_routes(service))
    for path, (name, kind) in _PAGE.items():
        app.add_api_route(path, _page_file(name, kind), include_in_schema=False)
    return app


def _openai_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI API"], route_class=_JsonRoute)

    @routes.post("/chat/completions", responses=_REPLY)
    async def chat_completion(body: ChatRequest, request: Request) -> Response:
        """Answer a conversation of text and images."""
        return await service.answer(body, request.scope[TICKET])

    @routes.post("/completions", responses=_REPLY)
    async def completion(body: CompletionRequest, request: Request) -> Response:
        """Continue a text."""
        return await service.answer(body, request.scope[TICKET])

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        """The one model served, with its back end and self-check."""
        return {"object": "list", "data": [service.model_card()]}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return service.model_card()

    return routes


def _operator_routes(service: Service) -> APIRouter:
    routes = APIRouter(tags=["Operations"])

    @routes.get("/health")
    async def health() -> dict[str, str]:
        """Liveness: the process answers."""
        return {"status": "ok"}

    @routes.get("/ready", responses={503: _ERROR})
    async def ready() -> dict[str, str]:
        """Readiness: the engine can take requests."""
        service.check_ready()
        return {"status": "ok"}

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes


def _page_file(name: str, kind: str) -> Callable[[], Coroutine[Any, Any, Response]]:
    content = files("llava_trt.server").joinpath("page", name).read_bytes()

    async def send() -> Response:
        return Response(content, media_type=f"text/{kind}", headers=_PAGE_HEADERS)

    return send


async def _error_response(_: Request, error: Exception) -> Response:
    return to_api_error(error).response()


class _JsonRequest(Request):
    async def json(self) -> Any:
        return parse_body(await self.body())


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_json
