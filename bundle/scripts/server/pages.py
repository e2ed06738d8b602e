"""The page, and the routes' reference. Both work offline."""

import re
from html import escape
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

router = APIRouter(include_in_schema=False)

PAGE = Path(__file__).with_name("page")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml", ".txt": "text/plain"}


@router.get("/")
def page() -> Response:
    return FileResponse(PAGE / "index.html")


@router.get("/page/{name}")
def asset(name: str) -> Response:
    """One of the page's files. A large one is stored, and sent, with gzip."""
    media_type = _TYPES.get(Path(name).suffix)
    for file in PAGE.iterdir():
        if media_type and file.name in (name, f"{name}.gz"):
            headers = None if file.name == name else {"Content-Encoding": "gzip"}
            return FileResponse(file, media_type=media_type, headers=headers)
    raise HTTPException(404, "The page has no such file.")


@router.get("/docs")
def reference(request: Request) -> Response:
    """The reference of all routes. FastAPI's own would load its script from another host."""
    schema = request.app.openapi()
    parts = []
    heading = None
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            if route["tags"][0] != heading:
                heading = route["tags"][0]
                parts.append(f"<h2>{escape(heading)}</h2>")
            parts += _describe_route(method, path, route)
    parts.append("<h2>Objects</h2>")
    for name, kind in schema["components"]["schemas"].items():
        parts.append(f'<h3 id="{name}">{name}</h3><p>{escape(kind.get("description", ""))}</p>')
        parts.append(_table("Field", kind["properties"]))
    return HTMLResponse(
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>VISTA3D routes</title>'
        '<link rel="stylesheet" href="page/style.css"><link rel="icon" href="page/icon.svg"><body class="reference">'
        f'<h1>Routes</h1><p>For tools: <a href="openapi.json">openapi.json</a>.</p>{"".join(parts)}'
    )


def _describe_route(method: str, path: str, route: dict[str, Any]) -> list[str]:
    """The HTML for one route of the OpenAPI schema."""
    bodies = route.get("requestBody", {}).get("content", {}).values()
    body: Any = next((content["schema"] for content in bodies), {})
    reply = next(iter(route["responses"].values())).get("content", {})
    query = {item["name"]: item["schema"] for item in route.get("parameters", ()) if item["in"] == "query"}
    parts = [
        f"<h3>{method.upper()} {escape(path)}</h3><p>{escape(route.get('description', ''))}</p>",
        _table("Query", query),
        _table("Body", body.get("properties", {})),
    ]
    for role, links in (("Body", _links(body)), ("Reply", _links(reply))):
        if links:
            parts.append(f"<p>{role}: {links}</p>")
    return parts


def _table(title: str, fields: dict[str, Any]) -> str:
    rows = (
        f"<tr><td>{name}<td>{_links(field) or field.get('type', '')}<td>{escape(field.get('description', ''))}"
        for name, field in fields.items()
    )
    return f"<table><tr><th>{title}<th>Type<th>Meaning{''.join(rows)}</table>" if fields else ""


def _links(schema: Any) -> str:
    return " ".join(f'<a href="#{name}">{name}</a>' for name in re.findall(r"#/components/schemas/(\w+)", str(schema)))
