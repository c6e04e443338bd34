"""From texts to vectors in host memory with the granite checkpoint, beside sentence-transformers."""

from functools import partial

import torch
from sentence_transformers import SentenceTransformer

import inlay
from mbert_data import GRANITE, passages, published
from timing import Row, Rows, checked_error, wall_us


def measure(texts: list[str], device: str, dtype: torch.dtype, batch_sizes: list[int], tolerance: float) -> Row:
    """The peer is timed at its best batch size. The error is against the peer in FP32."""
    folder = str(published(GRANITE))
    peer = SentenceTransformer(folder, device=device, model_kwargs={"dtype": torch.float32})
    reference = torch.from_numpy(peer.encode(texts, batch_size=batch_sizes[0]))
    with inlay.Encoder(folder, device=device) as encoder:
        error = checked_error(torch.from_numpy(encoder.encode(texts)), reference, tolerance)
        ours_us = wall_us(partial(encoder.encode, texts), 5)
    peer.to(dtype).encode(texts, batch_size=batch_sizes[0])
    times = {
        size: wall_us(partial(peer.encode, texts, batch_size=size), 1 if len(texts) > 1000 else 3)
        for size in batch_sizes
    }
    best = min(times, key=times.__getitem__)
    tokens = sum(map(len, peer.tokenizer(texts, truncation=True).input_ids))
    return {"tokens": tokens, "ours_us": ours_us, "error": error, "peer_us": times[best], "peer_batch_size": best}


def gpu_rows(_with_peer: bool) -> Rows:
    yield "mbert-text-10000", measure(passages(10_000), "cuda", torch.float16, [64, 128, 256, 512], 0.02)


def cpu_rows(_with_peer: bool) -> Rows:
    texts = passages(64)
    for name, batch in {
        "64": texts,
        "query": ["Why does the sea rise and fall twice a day?"],
        "long": [" ".join(texts)],
    }.items():
        yield f"mbert-cpu-{name}", measure(batch, "cpu", torch.float32, [8, 32] if len(batch) > 1 else [1], 2e-4)
