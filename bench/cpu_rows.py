"""The CPU beside OpenVINO and llama.cpp, on all the cores that this process may use."""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import inlay
from tests.client import Backend, least_cosine
from tests.lm import checkpoints, gguf_files, llama_cpp
from tests.lm.labs import Forward, Lab
from tests.oracles.search import GRANITE, passages, published
from timing import Row, Rows, checked_error, wall_us

OPENVINO = Path(__file__).parent.parent / "build/openvino"
CORES = len(os.sched_getaffinity(0))
LEAST_COSINE = 0.999
PROMPT, STEPS, REPEATS = 512, 32, 3
SIZES = {"max_tokens": PROMPT, "max_context": PROMPT + STEPS}
Embed = Callable[[], np.ndarray]


class FirstTokens(torch.nn.Module):
    """granite with its pooling. Padding sees every real token, since a row that sees none is NaN in OpenVINO's bf16."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        positions, keys = torch.arange(ids.shape[1]), mask.bool()[:, None, None, :]
        is_near = (positions[:, None] - positions).abs() <= self.model.config.local_attention // 2
        masks = {"full_attention": keys, "sliding_attention": keys & (is_near | ~keys.transpose(2, 3))}
        return self.model(input_ids=ids, attention_mask=masks).last_hidden_state[:, 0]


def openvino_peers(model: FirstTokens, folder: Path, texts: list[str]) -> dict[int, Embed]:
    """With its defaults, for each batch size. Texts of like length share a batch."""
    sys.path.append(str(OPENVINO))
    import openvino

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    example = tokenizer(texts[:2], padding=True, return_tensors="pt")
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        converted = openvino.convert_model(model, example_input=(example.input_ids, example.attention_mask))
    compiled = openvino.compile_model(converted, "CPU")

    def embed(size: int) -> np.ndarray:
        ids, vectors = tokenizer(texts).input_ids, np.empty((len(texts), model.model.config.hidden_size), np.float32)
        order = sorted(range(len(texts)), key=lambda index: len(ids[index]))
        for batch in (order[start : start + size] for start in range(0, len(texts), size)):
            padded = tokenizer.pad({"input_ids": [ids[index] for index in batch]}, return_tensors="np")
            vectors[batch] = compiled([padded.input_ids, padded.attention_mask])[0]
        return vectors

    return {size: partial(embed, size) for size in (1, 4, 16)}


def embedding_row(embed: Embed, reference: np.ndarray) -> tuple[float, float, float]:
    """The time, the error of the directions, and their least cosine."""
    vectors = embed()
    if not (cosine := least_cosine(vectors, reference)) >= LEAST_COSINE:
        raise ArithmeticError(f"the least cosine is {cosine}; at least {LEAST_COSINE} is needed")
    ours, exact = (torch.nn.functional.normalize(torch.from_numpy(each)) for each in (vectors, reference))
    return wall_us(embed, REPEATS), checked_error(ours, exact, 1.0), round(float(cosine), 7)


def modernbert_rows(with_peer: bool) -> Rows:
    folder, texts = published(GRANITE), passages(64)
    model, sequences = FirstTokens(folder), transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids
    reference = torch.cat([model.model(torch.tensor([ids])).last_hidden_state[:, 0] for ids in sequences]).numpy()
    shared: Row = {"tokens": sum(map(len, sequences))}
    if with_peer:
        peers = {size: embedding_row(embed, reference) for size, embed in openvino_peers(model, folder, texts).items()}
        best = min(peers, key=peers.__getitem__)
        shared |= {"peer_us": peers[best][0], "peer_error": peers[best][1], "peer_batch_size": best}
    for precision in ("int8", "bf16", "f32"):
        with inlay.Encoder(folder, "cpu", precision, max_threads=CORES) as encoder:
            us, error, cosine = embedding_row(partial(encoder.encode, texts), reference)
        yield f"cpu-mbert-64-{precision}", shared | {"ours_us": us, "error": error, "cosine": cosine}


def llama_us(path: Path, prompt: int, steps: int, past: int) -> float:
    """llama-bench's median time for a prompt, or for one of the steps after `past` tokens."""
    options = ["-p", prompt, "-n", steps, "-d", past, "-t", CORES, "-r", REPEATS, "-o", "json"]
    [result] = json.loads(llama_cpp.run("llama-bench", "-m", path, *options))
    return round(float(np.median(result["samples_ns"])) / 1000 / (steps or 1), 1)


def language_us(lab: Lab, ids: list[int]) -> dict[str, float]:
    prompt = Forward(lab, np.resize(ids, PROMPT), [0], [0, PROMPT], outputs=["logits"])
    step = Forward(lab, ids[:1], [0], outputs=["logits"])

    def repeat(call: Forward, past: int, count: int) -> None:
        lab.set_length(0, past)
        for _ in range(count):
            call.enqueue()

    repeat(prompt, 0, 1)
    times = {"prefill": wall_us(partial(repeat, prompt, 0, 1), REPEATS)}
    times["decode"] = round(wall_us(partial(repeat, step, PROMPT, STEPS), REPEATS) / STEPS, 1)
    if prompt.results().status or step.results().status:
        raise ArithmeticError("a timed call had a fault")
    return times


def language_rows(scratch: Path, with_peer: bool) -> Rows:
    """The errors are those of one passage's logits, against transformers in FP32 with the same dequantised weights."""
    folder, [text] = published(checkpoints.SMOLLM), passages(1)
    config = transformers.AutoConfig.from_pretrained(folder)
    plain = gguf_files.convert(folder, scratch / "F16.gguf", "F16", pre="smollm")
    for kind in ("Q8_0", "Q4_K_M"):
        path = llama_cpp.quantise(plain, scratch / f"{kind}.gguf", kind)
        # From 32 rows on, this build leaves its own products, which round their inputs, for BLAS in f32.
        ids, prompted = llama_cpp.results(path, text, scratch)
        _, decoded = llama_cpp.results(path, text, scratch, "-ub", 16)
        expected = gguf_files.oracle(path, config)(torch.tensor([ids])).logits[0]
        errors = [checked_error(torch.from_numpy(logits), expected, 1.0) for logits in (decoded, prompted)]
        decode: Row = {"tokens": 1, "peer_error": errors[0]}
        prefill: Row = {"tokens": PROMPT, "peer_error": errors[1]}
        if with_peer:
            decode["peer_us"], prefill["peer_us"] = llama_us(path, 0, STEPS, PROMPT), llama_us(path, PROMPT, 0, 0)
        for precision, suffix, most in [(None, "", errors[0]), ("f32", "-f32", 2e-5)]:
            with Lab(path, Backend("cpu", precision), slots=1, max_sequences=1, max_threads=CORES, **SIZES) as lab:
                # The second half is decoded.
                error = checked_error(torch.from_numpy(lab.feed(ids, [len(ids) // 2])), expected, most)
                times = language_us(lab, ids)
            for verb, row in {"decode": decode, "prefill": prefill}.items():
                yield f"cpu-lm-{verb}-{kind.lower()}{suffix}", row | {"ours_us": times[verb], "error": error}


def rows(with_peer: bool) -> Rows:
    yield from modernbert_rows(with_peer)
    with tempfile.TemporaryDirectory() as scratch:
        yield from language_rows(Path(scratch), with_peer)
