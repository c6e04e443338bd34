"""From texts to vectors in host memory with the granite checkpoint, beside sentence-transformers."""

from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from sentence_transformers import SentenceTransformer

import inlay
from mbert_rows import Engine
from tests.oracles.search import GRANITE, passages, published
from timing import Row, Rows, checked_error, graph_us, wall_us

# As `inlay.Encoder` has on CUDA.
BATCH_TOKENS = 32768


def measure(
    texts: list[str], device: str, dtype: torch.dtype, batch_sizes: list[int], tolerance: float, with_peer: bool
) -> Row:
    """The peer is timed at its best batch size. The error, of the first 512 texts, is against the peer in FP32."""
    folder = str(published(GRANITE))
    peer = SentenceTransformer(folder, device=device, model_kwargs={"dtype": torch.float32})
    reference = torch.from_numpy(peer.encode(texts[:512], batch_size=batch_sizes[0]))
    sequences = peer.tokenizer(texts, truncation=True).input_ids
    with inlay.Encoder(folder, device=device) as encoder:
        error = checked_error(torch.from_numpy(encoder.encode(texts))[:512], reference, tolerance)
        row: Row = {
            "tokens": sum(map(len, sequences)),
            "ours_us": wall_us(partial(encoder.encode, texts), 5),
            "error": error,
        }
    if device == "cuda":
        row["device_us"] = device_us(folder, sequences)
    if not with_peer:
        return row
    peer.to(dtype).encode(texts, batch_size=batch_sizes[0])
    times = {
        size: wall_us(partial(peer.encode, texts, batch_size=size), 1 if len(texts) > 1000 else 3)
        for size in batch_sizes
    }
    best = min(times, key=times.__getitem__)
    return row | {"peer_us": times[best], "peer_batch_size": best}


def device_us(folder: str, sequences: list[list[int]]) -> float:
    """The GPU's own time for the batches of a text call, in one graph."""
    batches: list[list[list[int]]] = [[]]
    for ids in sequences:
        if sum(map(len, batches[-1])) + len(ids) > BATCH_TOKENS:
            batches.append([])
        batches[-1].append(ids)
    with ExitStack() as cleanup:
        engine, out = Engine(folder, cleanup, "f16"), torch.empty(max(map(len, batches)), 384, device="cuda")
        calls = [
            partial(
                engine.forward,
                torch.tensor([*chain(*batch)]).int().cuda(),
                torch.tensor([0, *map(len, batch)]).cumsum(0).cuda(),
                out,
                "pooled",
            )
            for batch in batches
        ]
        return round(graph_us(calls) * len(calls), 1)


def gpu_rows(with_peer: bool) -> Rows:
    yield "mbert-text-10000", measure(passages(10_000), "cuda", torch.float16, [64, 128, 256, 512], 0.002, with_peer)


def cpu_rows(with_peer: bool) -> Rows:
    texts = passages(64)
    for name, batch in {
        "64": texts,
        "query": ["Why does the sea rise and fall twice a day?"],
        "long": [" ".join(texts)],
    }.items():
        yield (
            f"mbert-cpu-{name}",
            measure(batch, "cpu", torch.float32, [8, 32] if len(batch) > 1 else [1], 1e-5, with_peer),
        )
