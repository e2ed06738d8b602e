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
    for file in PAGE.iterdir():
        if file.name in (name, f"{name}.gz") and (kind := _TYPES.get(Path(name).suffix)):
            return FileResponse(
                file, media_type=kind, headers={"Content-Encoding": "gzip"} if file.name != name else None
            )
    raise HTTPException(404, "The page has no such file.")


@router.get("/docs")
def reference(request: Request) -> Response:
    """FastAPI's own would load its script from another host."""
    schema, parts, tag = request.app.openapi(), [], None
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            if tag != (tag := route["tags"][0]):
                parts.append(f"<h2>{escape(tag)}</h2>")
            bodies = route.get("requestBody", {}).get("content", {}).values()
            body: Any = next((content["schema"] for content in bodies), {})
            reply = next(iter(route["responses"].values())).get("content", {})
            query = {item["name"]: item["schema"] for item in route.get("parameters", ()) if item["in"] == "query"}
            parts.append(f"<h3>{method.upper()} {escape(path)}</h3><p>{escape(route.get('description', ''))}</p>")
            parts += [_table("Query", query), _table("Body", body.get("properties", {}))]
            parts += [
                f"<p>{role}: {link}</p>" for role, of in (("Body", body), ("Reply", reply)) if (link := _links(of))
            ]
    parts.append("<h2>Objects</h2>")
    for name, kind in schema["components"]["schemas"].items():
        parts.append(f'<h3 id="{name}">{name}</h3><p>{escape(kind.get("description", ""))}</p>')
        parts.append(_table("Field", kind["properties"]))
    return HTMLResponse(
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>VISTA3D routes</title>'
        '<link rel="stylesheet" href="page/style.css"><link rel="icon" href="page/icon.svg"><body class="reference">'
        f'<h1>Routes</h1><p>For tools: <a href="openapi.json">openapi.json</a>.</p>{"".join(parts)}'
    )


def _table(title: str, fields: dict[str, Any]) -> str:
    rows = (
        f"<tr><td>{name}<td>{_links(field) or field.get('type', '')}<td>{escape(field.get('description', ''))}"
        for name, field in fields.items()
    )
    return f"<table><tr><th>{title}<th>Type<th>Meaning{''.join(rows)}</table>" if fields else ""


def _links(schema: Any) -> str:
    return " ".join(f'<a href="#{name}">{name}</a>' for name in re.findall(r"#/components/schemas/(\w+)", str(schema)))
