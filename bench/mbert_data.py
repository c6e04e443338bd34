"""Weights, vocabularies and real text, for the benchmarks and the tests."""

import ast
import functools
import os
from pathlib import Path

import numpy as np
import numpy.typing as npt
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers import ModernBertConfig, ModernBertModel, PreTrainedTokenizerFast

from inlay._hub import checkpoint_folder

GRANITE = "ibm-granite/granite-embedding-small-english-r2"
GRANITE_WIDTHS = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}


def published(name: str, file: str = "") -> Path:
    """A checkpoint, or one file of it. INLAY_TEST_MODELS names a folder of them, for a machine without the hub."""
    if local := os.environ.get("INLAY_TEST_MODELS"):
        return Path(local, name.split("/")[1], file)
    return Path(hf_hub_download(name, file) if file else checkpoint_folder(name))


@torch.no_grad()
def random_encoder(config: ModernBertConfig) -> ModernBertModel:
    """In f32, with weights that f16 holds exactly."""
    model = ModernBertModel(config).eval()
    for tensor in model.parameters():
        tensor.copy_((tensor.normal_(std=0.02) + (tensor.ndim == 1)).half())
    return model


def framed(tokenizer: tokenizers.Tokenizer) -> PreTrainedTokenizerFast:
    """With ModernBERT's normaliser and special tokens."""
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.add_special_tokens(["[PAD]", "[CLS]", "[SEP]", "[MASK]"])
    framing = [(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", special_tokens=framing
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "attention_mask"],
    )


def passages(count: int) -> list[str]:
    """Real English that every test machine has: the docstrings of two packages, in pieces of 20 to 100 words."""
    found: dict[str, None] = {}
    for path in (path for package in (torch, transformers) for path in sorted(Path(package.__path__[0]).rglob("*.py"))):
        try:
            nodes = ast.walk(ast.parse(path.read_bytes()))
        except SyntaxError:  # written for a newer Python
            continue
        for node in nodes:
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                words = (ast.get_docstring(node) or "").split()
                found |= {" ".join(words[start : start + 100]): None for start in range(0, len(words) - 19, 100)}
        if len(found) >= count:
            return list(found)[:count]
    raise LookupError(f"there are only {len(found)} passages")


@functools.cache
def search_texts() -> list[str]:
    """100 queries, which are the first words of passages that are held out, and then 2,000 passages."""
    found = passages(2100)
    return [" ".join(text.split()[:12]) for text in found[::21]] + [text for at, text in enumerate(found) if at % 21]


def search_agreement(vectors: npt.NDArray[np.float32], reference: npt.NDArray[np.float32]) -> tuple[float, float]:
    """For the vectors of `search_texts`: the least cosine, and how many of a query's top 10 both find on average."""
    units = [
        some / np.linalg.norm(some, axis=1, keepdims=True) for some in (vectors.astype(float), reference.astype(float))
    ]
    ours, theirs = (np.argsort(-unit[:100] @ unit[100:].T)[:, :10] for unit in units)
    return float((units[0] * units[1]).sum(1).min()), float((ours[:, :, None] == theirs[:, None]).sum() / 100)
