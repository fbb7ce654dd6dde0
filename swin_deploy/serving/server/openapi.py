"""The OpenAPI description of a server, with the parameters and the rows of the bundles that it has."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.serving.predict.rows import result_columns, summary_names, vector_names
from swin_deploy.serving.server.limits import ServerLimits
from swin_deploy.serving.server.models import Model
from swin_deploy.serving.server.protocol import HEADER_LENGTH
from swin_deploy.serving.server.queries import GROUPS, MEDIA_TYPES
from swin_deploy.serving.server.replies import BINARY, JSON
from swin_deploy.version import VERSION

Schema = dict[str, Any]

_TYPES: dict[type, Any] = {int: "integer", float: ["number", "null"], str: "string", dict: "object"}
_FILE = {"type": "string", "format": "binary"}
_CLASS = {"index": int, "label": str, "probability": float, "logit": float, "value": float}
_TENSOR = {"name": str, "datatype": str, "shape": [int], "parameters": dict, "data": [float]}


def describe_api(models: dict[str, Model], limits: ServerLimits) -> Schema:
    loading = {"503": _error("A bundle is still being checked, or the server is stopping.")}
    errors = {
        "400": _error("The image or a parameter is wrong."),
        "408": _error(f"The body took more than {limits.client_seconds:g} seconds."),
        "413": _error(
            f"Past a limit: {limits.max_request_mib} MiB for the body, {limits.max_pixels} pixels, or "
            f"{limits.max_result_mib} MiB for the result."
        ),
        "503": _error(f"The queue of {limits.max_queue} is full, or the server is not ready."),
    }
    paths = {
        "/v2": _page("The server's name, version and extensions."),
        "/v2/health/live": _page("The server runs."),
        "/v2/health/ready": _page("Every bundle has passed its check.", loading),
        "/metrics": _page("Metrics for Prometheus.", media_type="text/plain"),
        "/openapi.json": _page("This description."),
    }
    for model in models.values():
        name = quote(model.name)
        paths[f"/predict/{name}"] = _predict(model.bundle.manifest, errors)
        if len(models) == 1:
            paths["/predict"] = paths[f"/predict/{name}"]
        paths[f"/v2/models/{name}"] = _page("The names, types and shapes of the graph's tensors.")
        paths[f"/v2/models/{name}/ready"] = _page("The bundle has passed its check.", loading)
        paths[f"/v2/models/{name}/infer"] = _infer(errors)
    return {"openapi": "3.1.0", "info": {"title": "swin-deploy", "version": VERSION}, "paths": paths}


def _predict(manifest: Manifest, errors: Schema) -> Schema:
    parameters = [
        {"name": name, "in": "query", "description": schema["description"], "schema": _without_our_keys(schema)}
        for group in GROUPS
        for name, schema in group.model_json_schema()["properties"].items()
    ]
    for name, port in manifest.signature.inputs.items():
        description = f"An input of the model, as JSON: {port.dtype} of shape {list(port.shape)}."
        parameters.append({"name": name, "in": "query", "description": description, "schema": {"type": "string"}})
    columns: dict[str, Any] = {"image": str, "error": str} | result_columns(manifest)
    columns.pop("saved", None)
    columns |= {name: [float] for name in vector_names(manifest)}
    if manifest.scores:
        columns["classes"] = [_CLASS]
    if summary_names(manifest):
        columns["outputs"] = dict
    answers: dict[str, Schema] = {JSON: {"oneOf": [_schema(columns), _schema([columns])]}}
    if manifest.decoding:
        answers |= dict.fromkeys(MEDIA_TYPES.values(), _FILE)
    files = ("image", "trimap") if manifest.preprocessing.trimap else ("image",)
    form = {"type": "object", "properties": {name: {"type": "array", "items": _FILE} for name in files}}
    responses = {
        "200": _body("The image's row, a list of rows for several images, or the result's file.", answers),
        "406": _error("The bundle gives none of the accepted types."),
        "422": _error("The model gives NaN or infinity for this image."),
    }
    request = _body("One image, or a form with any number.", {BINARY: _FILE, "multipart/form-data": form})
    return _post("Get classes, a mask, boxes or a picture.", parameters, request, responses | errors)


def _infer(errors: Schema) -> Schema:
    where = "The length of the JSON, if binary tensors follow it."
    parameters = [{"name": HEADER_LENGTH, "in": "header", "description": where, "schema": {"type": "integer"}}]
    asked = {"id": str, "inputs": [_TENSOR], "outputs": [{"name": str, "parameters": dict}], "parameters": dict}
    given = {"id": str, "model_name": str, "model_version": str, "outputs": [_TENSOR]}
    request = _body("The graph's inputs.", {JSON: _schema(asked), BINARY: _FILE})
    responses = {"200": _body("The graph's outputs.", {JSON: _schema(given), BINARY: _FILE})}
    return _post("Run the graph, by the Open Inference Protocol.", parameters, request, responses | errors)


def _post(summary: str, parameters: list[Schema], request: Schema, responses: Schema) -> Schema:
    body = request | {"required": True}
    return {"post": {"summary": summary, "parameters": parameters, "requestBody": body, "responses": responses}}


def _page(summary: str, errors: Schema | None = None, media_type: str = JSON) -> Schema:
    return {"get": {"summary": summary, "responses": {"200": _body(summary, {media_type: {}})} | (errors or {})}}


def _error(description: str) -> Schema:
    return _body(description, {JSON: _schema({"error": str})})


def _body(description: str, schemas: dict[str, Any]) -> Schema:
    return {"description": description, "content": {kind: {"schema": schema} for kind, schema in schemas.items()}}


def _schema(kind: Any) -> Schema:
    """From a type as `Task.columns` states it."""
    if isinstance(kind, dict):
        return {"type": "object", "properties": {name: _schema(own) for name, own in kind.items()}}
    if isinstance(kind, list):
        return {"type": "array", "items": _schema(kind[0])}
    return {"type": _TYPES[kind]}


def _without_our_keys(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in ("metavar", "description", "title")}
