"""vLLM's routes for loading and unloading LoRA adapters while the server runs."""

from typing import Annotated

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from redshard_router.api.adapters import Adapters
from redshard_router.api.fields import Schema

# Names reach logs and metrics, where a comma separates them.
_Name = Annotated[str, Field(pattern=r"^[^\p{C},]+$", max_length=256)]


class UnloadBody(Schema):
    lora_name: _Name


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(pattern=r"^\P{C}+$", max_length=4096)]
    load_inplace: bool = False


def add_adapter_routes(app: FastAPI, adapters: Adapters) -> None:
    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: LoadBody) -> Response:
        """Offer an adapter from a folder on the server, or from the hub."""
        await adapters.load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: UnloadBody) -> Response:
        """Stop offering an adapter. Requests that have begun will finish."""
        adapters.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
