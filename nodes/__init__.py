"""All that knows ComfyUI."""
