"""From texts to vectors in host memory in granite's shape, beside sentence-transformers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import tokenizers
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import ModernBertConfig

import inlay
from mbert_data import GRANITE_WIDTHS, framed, passages, published, random_encoder
from timing import Row, Rows, checked_error, wall_us


@contextmanager
def checkpoint() -> Iterator[str]:
    """Random weights, and GPT-2's vocabulary, which like ModernBERT's is a byte-level BPE of 50,000 tokens."""
    vocabulary = tokenizers.Tokenizer.from_file(str(published("openai-community/gpt2", "tokenizer.json")))
    with tempfile.TemporaryDirectory() as encoder, tempfile.TemporaryDirectory() as folder:
        random_encoder(ModernBertConfig(num_hidden_layers=12, **GRANITE_WIDTHS)).save_pretrained(encoder)
        framed(vocabulary).save_pretrained(encoder)
        modules = [Transformer(encoder, max_seq_length=8192), Pooling(GRANITE_WIDTHS["hidden_size"], "cls")]
        SentenceTransformer(modules=modules, device="cpu").save(folder, create_model_card=False)
        yield folder


def measure(
    folder: str, texts: list[str], device: str, dtype: torch.dtype, batch_sizes: list[int], tolerance: float
) -> Row:
    """The peer is timed at its best batch size. The error is against the peer in FP32."""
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
    with checkpoint() as folder:
        yield "mbert-text-10000", measure(folder, passages(10_000), "cuda", torch.float16, [64, 128, 256, 512], 0.02)


def cpu_rows(_with_peer: bool) -> Rows:
    texts = passages(64)
    batches = {"64": texts, "query": ["Why does the sea rise and fall twice a day?"], "long": [" ".join(texts)]}
    with checkpoint() as folder:
        for name, batch in batches.items():
            sizes = [8, 32] if len(batch) > 1 else [1]
            yield f"mbert-cpu-{name}", measure(folder, batch, "cpu", torch.float32, sizes, 2e-4)
