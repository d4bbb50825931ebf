"""Serves the playground's files, which need no build step and nothing from outside."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    path.name: (path.read_bytes(), _TYPES[suffix])
    for path in files(__name__).iterdir()
    if (suffix := path.name.rpartition(".")[2]) in _TYPES
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await asset("index.html")


@router.get("/playground/{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    content, media_type = _FILES[name]
    return Response(content, headers=_HEADERS, media_type=media_type)
