"""The OpenAPI description of a server."""

from collections.abc import Mapping
from typing import Any

import msgspec

from manyhot.models.scoring import ScoringModel
from manyhot.serving.server.protocol import MAX_ROWS, Answer, Question
from manyhot.wording import role_text

_REFERENCE = "#/components/schemas/{name}"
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
    """That of a model that scores rows, with its columns."""
    described = model.schema.describe()[: len(model.schema.columns)]
    columns = {column["name"]: {"description": role_text(column)} for column in described}
    if model.schema.offset is not None:
        columns[model.schema.offset] = {"description": "the offset", "type": "number"}
    found = document(model.digest, {"/predict": Question}, Answer)
    schemas, row = found["components"]["schemas"], {"$ref": _REFERENCE.format(name="Row")}
    schemas["Row"] = {"type": "object", "properties": columns}
    rows = {"type": "array", "items": row, "maxItems": MAX_ROWS}
    schemas[Question.__name__]["properties"] |= {"rows": rows, "context": row}
    return found


def document(version: str | None, questions: Mapping[str, type], answer: type) -> dict[str, Any]:
    """That of any server. `questions` has the struct that each path takes in a POST."""
    structs = answer, *questions.values()
    (of_answer, *of_questions), schemas = msgspec.json.schema_components(
        structs, ref_template=_REFERENCE
    )
    error = {"type": "object", "properties": {"error": {"type": "string"}}}
    responses = {"200": {"description": "The answer", "content": _json(of_answer)}}
    for status, meaning in _REFUSALS.items():
        responses[status] = {"description": meaning, "content": _json(error)}
    paths: dict[str, Any] = {}
    for path, question in zip(questions, of_questions, strict=True):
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
