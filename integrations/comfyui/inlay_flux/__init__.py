"""A ComfyUI node that runs the blocks of FLUX.1 on Inlay. `make comfyui` puts the library in a copy of this folder."""

from .node import InlayFlux

NODE_CLASS_MAPPINGS = {"InlayFlux": InlayFlux}
NODE_DISPLAY_NAME_MAPPINGS = {"InlayFlux": "Inlay for FLUX.1"}
