"""PonderWeaver: controlled text-to-image for ComfyUI, on Infinity and on FLUX."""

from typing import Any

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    """Return the pack's nodes. Only ComfyUI calls this, so the rest imports without it."""
    from .nodes.extension import PonderWeaverExtension

    return PonderWeaverExtension()
