"""The OpenAPI description of a server."""

from typing import Any

import msgspec

from manyhot.models.scoring import ScoringModel
from manyhot.serving.server.protocol import MAX_ROWS, Answer, Question
from manyhot.wording import role_text

_PAGES = {
    "/health": "Answers once the model is ready",
    "/model": "The model that is being served",
    "/metrics": "Counts, latencies and unseen IDs, for Prometheus",
}
_REFUSALS = {
    "400": "The body is not JSON",
    "408": "The request came too slowly",
    "413": "The request passes a limit on its size",
    "415": "The body is compressed, and not with gzip",
    "422": "A key is missing, or a value cannot be used",
    "429": "Too many large requests are waiting",
}


def openapi(model: ScoringModel) -> dict[str, Any]:
    described = model.schema.describe()[: len(model.schema.columns)]
    columns = {column["name"]: {"description": role_text(column)} for column in described}
    if model.schema.offset is not None:
        columns[model.schema.offset] = {"description": "the offset", "type": "number"}
    row = {"$ref": "#/components/schemas/Row"}
    question = {
        "description": Question.__doc__,
        "type": "object",
        "required": ["rows"],
        "additionalProperties": False,
        "properties": {
            "rows": {"type": "array", "items": row, "maxItems": MAX_ROWS},
            "context": row,
            "top_k": {"type": "integer", "minimum": 1},
            "choose": {"type": "boolean"},
            "values": {"type": "object", "additionalProperties": {"type": "number"}},
            "explain": {"type": "integer", "minimum": 1},
            "uncertainty": {"type": "boolean"},
        },
    }
    (answer,), schemas = msgspec.json.schema_components(
        [Answer], ref_template="#/components/schemas/{name}"
    )
    schemas["Row"] = {"type": "object", "properties": columns}
    return document(model.digest, {"/predict": question}, answer, schemas)


def document(
    version: str | None, questions: dict[str, Any], answer: Any, schemas: dict[str, Any]
) -> dict[str, Any]:
    """`questions` has the schema of the body of a POST, by its path."""
    error = {"type": "object", "properties": {"error": {"type": "string"}}}
    responses = {"200": {"description": "The answer", "content": _json(answer)}}
    for status, meaning in _REFUSALS.items():
        responses[status] = {"description": meaning, "content": _json(error)}
    paths: dict[str, Any] = {}
    for path, question in questions.items():
        body = {"required": True, "content": _json(question)}
        paths[path] = {"post": {"requestBody": body, "responses": responses}}
    for path, meaning in _PAGES.items():
        paths[path] = {"get": {"responses": {"200": {"description": meaning}}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "manyhot", "version": version},
        "paths": paths,
        "components": {"schemas": schemas},
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
