"""The API browser at `/docs`. FastAPI's own loads Swagger UI from a CDN, which a cluster often cannot reach."""

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

# Its addresses are relative, so that it also works under a proxy's prefix.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Spillway - Swagger UI</title>
<link rel="icon" href="docs/static/favicon.png">
<link rel="stylesheet" href="docs/static/swagger-ui.css">
<div id="api"></div>
<script src="docs/static/swagger-ui-bundle.js"></script>
<script>
  SwaggerUIBundle({ dom_id: "#api", url: "openapi.json", deepLinking: true, showCommonExtensions: true });
</script>
</html>
"""


def add_api_browser(app: FastAPI) -> None:
    # Only fastapi-offline's files are used, since its code calls what FastAPI has deprecated.
    app.mount("/docs/static", StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/docs", include_in_schema=False)
    def get_api_browser() -> HTMLResponse:
        return HTMLResponse(_PAGE)
