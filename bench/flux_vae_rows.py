"""The decoder of FLUX.1's VAE with random weights, by graph replay. Errors are against diffusers in FP32."""

import copy
import tempfile
from collections.abc import Callable, Sequence

import torch

from tests.client import Backend, relative_error
from tests.flux.decoders import Decoder, Decoding, random_latent
from tests.oracles import flux_vae as oracle
from timing import Row, Rows, current_stream, graph_us

# At 1024², for diffusers 0.43 on an H100: compiled, in bf16, with the channels last.
RECORDED: Row = {"peer_us": 37129, "floor_us": 13200}


def replay_us(call: Decoding) -> float:
    return graph_us([lambda: call.enqueue(current_stream())])


def rows(
    with_peer: bool,
    device: str = "cuda",
    sides: Sequence[int] = (128, 64, 256),
    time_us: Callable[[Decoding], float] = replay_us,
    **config: object,
) -> Rows:
    """`sides` are the latents'. The peer's time is always the recorded one."""
    model, too_inexact = oracle.random_vae(device, **config), []
    peer = torch.nn.Module.bfloat16(copy.deepcopy(model))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for side in sides:
            latent = random_latent(side, side)
            expected = oracle.decode(model, latent)
            peer_error = relative_error(oracle.decode(peer, latent), expected)
            torch.cuda.empty_cache()
            name = f"flux-vae-{len(expected)}"
            row: Row = {"tokens": side * side // 4, "peer_error": float(f"{peer_error:.3g}")}
            for portable, time_key, error_key in [(False, "ours_us", "error"), (True, "portable_us", "portable_error")]:
                with Decoder(folder, Backend(device, "bf16", portable), max_latent_pixels=side * side) as ours:
                    error = relative_error(ours(latent).values, expected)
                    row |= {time_key: time_us(Decoding(ours, latent, values=None)), error_key: float(f"{error:.3g}")}
                    row["workspace_bytes"] = ours.workspace.size
                too_inexact += [] if error <= 1.25 * peer_error else [f"{name}'s {error_key}"]
            yield name, row | (RECORDED if len(expected) == 1024 else {})
    if too_inexact:
        raise ArithmeticError(f"these are much less accurate than the peer: {too_inexact}")
