"""FLUX.1's text encoders and a whole image, with random weights. Errors are against the peer in FP32.

The weights pass through temporary files of 34 GB.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from flux_step_rows import save
from inlay._native import lib
from inlay.flux import Pipeline
from tests.client import Backend, relative_error
from tests.flux import tiny_pipeline
from tests.flux.encoders import Encoder
from tests.oracles import flux_model, flux_pipeline, flux_vae
from tests.oracles.flux_text import encode, random_encoder
from timing import Row, Rows, current_stream, graph_us, wall_us

# transformers under torch.compile on an H100, in a graph.
RECORDED_T5 = {"peer_us": 12477, "floor_us": 6100}
PROMPT, STEPS, GUIDANCE = "A lighthouse on a cliff at dusk, as the tide comes in.", 4, 4.0
# Changes to each part's config, for a trial at another size.
Configs = dict[str, dict[str, Any]]


def errors(ours: np.ndarray, peer: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    return {
        name: float(f"{relative_error(one, reference):.3g}") for name, one in [("error", ours), ("peer_error", peer)]
    }


def save_parameters(model: nn.Module, path: Path) -> None:
    """Those of a model in bf16."""
    path.parent.mkdir(exist_ok=True)
    save(dict(model.named_parameters()), path)


def text_rows(with_peer: bool, device: str = "cuda", configs: Configs | None = None) -> Rows:
    """The peer's time is always the recorded one."""
    too_inexact = []
    for kind, tokens in [("t5", 512), ("clip", 77)]:
        model = random_encoder(kind, device, **(configs or {}).get(kind, {}))
        ids = np.random.default_rng(0).integers(0, model.config.vocab_size, tokens)
        reference, peer = encode(model, ids)["hidden_states"], encode(model.bfloat16(), ids)["hidden_states"]
        with tempfile.TemporaryDirectory() as folder:
            save_parameters(model, path := Path(folder, "encoder.safetensors"))
            del model
            torch.cuda.empty_cache()
            with Encoder(path, kind, Backend(device, "default"), load_tokenizer=0) as ours:
                args, buffers = ours.start().prepare(ids)
                forward = partial(lib.flux_text_forward, ours.engine, args)
                us = (
                    graph_us([partial(_on_current_stream, forward)])
                    if device == "cuda"
                    else wall_us(partial(forward, None), 1)
                )
                measured = errors(buffers["hidden_states"].read(), peer, reference)
        too_inexact += [] if measured["error"] <= 1.25 * measured["peer_error"] else [kind]
        yield (
            f"flux-{kind}-{tokens}",
            {"tokens": tokens, "ours_us": us, **measured, **(RECORDED_T5 if kind == "t5" else {})},
        )
    if too_inexact:
        raise ArithmeticError(f"these are much less accurate than the peer: {too_inexact}")


def _on_current_stream(call: partial[int]) -> None:
    call(current_stream())


def _used_bytes(device: str) -> int:
    """Of the whole card, so nothing else may be running on it."""
    if device == "cpu":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total - free


def _diffusers(folder: Path, noise: np.ndarray, device: str, configs: Configs) -> tuple[Row, np.ndarray, np.ndarray]:
    """Saves a pipeline. Returns its time and memory, and its images in bf16 and in FP32."""
    parts = {
        "text_encoder": random_encoder("clip", device, **configs.get("clip", {})).bfloat16(),
        "text_encoder_2": random_encoder("t5", device, **configs.get("t5", {})).bfloat16(),
        "transformer": flux_model.random_model(device, torch.bfloat16, **configs.get("transformer", {})),
        "vae": nn.Module.bfloat16(flux_vae.random_vae(device, **configs.get("vae", {}))),
    }
    for name, part in parts.items():
        is_encoder = name.startswith("text")
        save_parameters(part, folder / name / ("model.safetensors" if is_encoder else tiny_pipeline.WEIGHTS))
        (part.config.save_pretrained if is_encoder else part.save_config)(folder / name)
    tiny_pipeline.save_tokenizers(folder)
    theirs = flux_pipeline.pipeline_of(parts, folder, use_dynamic_shifting=True)
    theirs.scheduler.save_pretrained(folder / "scheduler")
    generate = partial(flux_pipeline.image, theirs, noise, STEPS, GUIDANCE)
    in_bf16, is_gpu = generate(prompt=PROMPT), device == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    row: Row = {"peer_us": wall_us(partial(generate, prompt=PROMPT), 3)}
    row["peer_bytes"] = torch.cuda.max_memory_allocated() if is_gpu else 0

    # In FP32, T5 and the transformer do not fit together.
    for name in ("text_encoder", "text_encoder_2", "vae"):
        nn.Module.float(parts[name])
    text, pooled, _ = theirs.encode_prompt(PROMPT)
    for name in ("text_encoder", "text_encoder_2"):
        for parameter in parts[name].parameters():
            parameter.data = parameter.new_empty(0)
    torch.cuda.empty_cache()
    nn.Module.float(parts["transformer"])
    reference = generate(prompt_embeds=text, pooled_prompt_embeds=pooled)
    for parameter in parts["transformer"].parameters():
        parameter.data = parameter.new_empty(0)
    return row, in_bf16, reference


def image_rows(with_peer: bool, device: str = "cuda", side: int = 1024, configs: Configs | None = None) -> Rows:
    """By wall clock, from the prompt to pixels on the host, beside diffusers as it comes: in bf16, and not compiled.

    The peer's memory is the peak of its tensors. Ours is all that the card has lost to the pipeline, with its code.
    """
    noise = np.random.default_rng(0).standard_normal((16, side // 8, side // 8), np.float32)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        peer, in_bf16, reference = _diffusers(folder, noise, device, configs or {})
        for name, precision, in_turn in [("bf16", "bf16", False), ("fp8-in-turn", "fp8", True)]:
            before = _used_bytes(device)
            with Pipeline(folder, device, precision, load_in_turn=in_turn) as ours:
                generate = partial(ours.generate, PROMPT, side, side, STEPS, GUIDANCE, noise)
                row: Row = {"tokens": side * side // 256 + 512, **errors(generate(), in_bf16, reference)}
                row |= {"ours_us": wall_us(generate, 1 if in_turn else 3), "ours_bytes": _used_bytes(device) - before}
            yield f"image-{side}-{name}", row | peer
