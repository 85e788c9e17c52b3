"""The explorer's web server. Requests must carry the token from the printed URL."""

import asyncio
import functools
import json
import mimetypes
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from widemargin.explorer import scene
from widemargin.explorer.file_columns import MAX_CLASSES
from widemargin.explorer.presets import build_presets
from widemargin.explorer.solving import solve_scene
from widemargin.plot.style import COLORS

LOOPBACK_HOST, MAX_REQUEST_BYTES, MAX_CONNECTIONS = "127.0.0.1", 1 << 18, 32
RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# Starlette asks `mimetypes`, whose defaults the Windows registry can override (starlette#829).
# Browsers refuse a module script or a stylesheet of any other type.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


def create_app(table: dict[str, Any] | None, token: str) -> Starlette:
    for suffix, media_type in MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    config = {
        "presets": build_presets(),
        "table": table,
        "colors": COLORS[:MAX_CLASSES],
        "max_points": scene.MAX_POINTS,
        "formulations": [[*key, sliders] for key, (_, sliders) in scene.FORMULATIONS.items()],
        "kernels": scene.KERNEL_SLIDERS,
    }
    solve_lock = asyncio.Lock()

    async def handle_solve(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_REQUEST_BYTES:
                return PlainTextResponse(f"The request exceeds {MAX_REQUEST_BYTES:,} bytes.", 413)
        try:
            requested_scene = scene.Scene.from_request(json.loads(body), table)
        except (ValueError, RecursionError) as error:
            return PlainTextResponse(str(error), 400)
        async with solve_lock:
            return JSONResponse(await run_in_threadpool(solve_scene, requested_scene))

    routes = [
        Route("/config", lambda _: JSONResponse(config)),
        Route("/solve", handle_solve, methods=["POST"]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK_HOST, "localhost"]),
        Middleware(BaseHTTPMiddleware, dispatch=functools.partial(_authorize_request, token)),
    ]
    return Starlette(routes=routes, middleware=middleware)


async def _authorize_request(
    token: str, request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    server_origin = f"http://{request.headers['host']}"
    if request.headers.get("origin", server_origin) != server_origin:
        return PlainTextResponse("Requests from other sites are refused.", 403)
    # A cookie is unsuitable: the browser would also send it to other users' servers on this host.
    has_token = secrets.compare_digest(
        request.query_params.get("token", "").encode(), token.encode()
    )
    if not has_token and not request.scope["path"].endswith((".js", ".css")):
        return PlainTextResponse("Open the whole address that widemargin explore printed.", 403)
    response = await call_next(request)
    response.headers.update(RESPONSE_HEADERS)
    return response


def open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((LOOPBACK_HOST, port))
    except OSError as error:
        raise ValueError(f"Port {port} cannot be used ({error.strerror}); try another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # avoids a 40 ms delay
    return listener


def create_server(table: dict[str, Any] | None, token: str) -> uvicorn.Server:
    options: dict[str, Any] = {"log_level": "warning", "limit_concurrency": MAX_CONNECTIONS}
    return uvicorn.Server(uvicorn.Config(create_app(table, token), ws="none", **options))


def warm_up_jit() -> None:
    """Load or compile the Numba functions in advance, so that no request waits for them."""
    for name in "overlap", "iris", "wave":
        preset, sliders = build_presets()[name], {"C": 1, "epsilon": 0.1, "gamma": 1}
        request = preset["settings"] | {"points": preset["points"], "bounds": [-4, 4, -3, 3]}
        solve_scene(scene.Scene.from_request(request | {"kernel": "rbf", "sliders": sliders}))


def serve(table: dict[str, Any] | None, port: int, open_browser: bool) -> None:
    with open_listener(port) as listener, tempfile.TemporaryDirectory() as private_directory:
        warm_up_jit()
        token = secrets.token_hex(24)
        url = f"http://{LOOPBACK_HOST}:{listener.getsockname()[1]}/?token={token}"
        print(f"The explorer is at {url} until you press Ctrl-C.", flush=True)
        # Other users can read the browser's command line, so pass the token in a private file.
        if table is not None:
            redirect_file = Path(private_directory, "explorer.html")
            redirect_file.write_text(f'<meta http-equiv="refresh" content="0;url={url}">', "utf-8")
            url = redirect_file.as_uri()
        if open_browser:  # in a thread, because a text browser blocks until it is closed
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        create_server(table, token).run([listener])
