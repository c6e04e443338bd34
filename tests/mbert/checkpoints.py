"""Checkpoints that transformers and sentence-transformers save themselves, and those libraries as the oracle."""

import functools
import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModel, ModernBertConfig, ModernBertModel, PreTrainedTokenizerFast

from tests.client import REHEARSAL
from tests.oracles import search as mbert_data
from tests.oracles.search import GRANITE  # noqa: F401

BASE = "answerdotai/ModernBERT-base"
GRANITE_WIDTHS = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
VOCABULARY = 512
ORACLE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Model-written.
PASSAGES = Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").splitlines()
AWKWARD_TEXTS = [
    "",
    " ",
    "a  b    c\t\td\r\ne\n\n",
    "  spaces at both ends  ",
    "cafe\u0301 is café after NFC",
    "Größe, 東京, Ελληνικά, עברית and 🙂👍🏽",
    "[CLS] typed [SEP] by a user [MASK]",
    "\ufeffa byte-order mark and a no-break\u00a0space",
]
SHAPES = {
    "head32": {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 96},
    "head64": {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 320},
}
# Those of Ettin, mmBERT-small and ModernBERT-large: hidden size, heads and intermediate size.
PUBLISHED_WIDTHS = [(256, 4, 384), (384, 6, 576), (384, 6, 1152), (512, 8, 768), (1024, 16, 2624), (1792, 28, 3840)]


@functools.cache
def _folder_or_reason(name):
    try:
        folder = mbert_data.published(name)
    except LocalEntryNotFoundError:
        return f"the hub does not serve {name} to this machine"
    return folder if folder.exists() else f"INLAY_TEST_MODELS has no {name}"


def published_or_skip(name):
    found = _folder_or_reason(name)
    return found if isinstance(found, Path) else pytest.skip(found)


def require_hub(name):
    if "INLAY_TEST_MODELS" in os.environ:
        pytest.skip("needs the hub")
    published_or_skip(name)


@functools.cache
def small_tokenizer():
    """Byte-level BPE with ModernBERT's normaliser, framing and tokens for runs of spaces."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["[PAD]", "[CLS]", "[SEP]", "[MASK]"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(PASSAGES, trainer)
    tokenizer.add_tokens([" " * count for count in (2, 4, 24, 200)])
    return framed(tokenizer)


def framed(tokenizer):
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


@torch.no_grad()
def randomise(model, sharpness=1.5, update=1.0, seed=0):
    """The default initialisation gives uniform attention and unit gains, which would hide most faults."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.normal_(std=0.3, generator=generator)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5, generator=generator)
        else:
            scale = sharpness if "Wqkv" in name else update if "Wo" in name else 1.0
            tensor.normal_(std=scale * tensor.shape[1] ** -0.5, generator=generator)
    return model.eval()


def save_small(folder, shape="head32", kind=ModernBertModel, dtype=torch.float32, shard="1GB", **config):
    special = {"pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
    defaults = {"vocab_size": VOCABULARY, "num_hidden_layers": 4, "max_position_embeddings": 1024}
    model = kind(ModernBertConfig(**{**defaults, **special, **SHAPES[shape], **config}))
    randomise(model).to(dtype).save_pretrained(folder, max_shard_size=shard)
    small_tokenizer().save_pretrained(folder)
    return Path(folder)


DELIMITER = 15


@torch.no_grad()
def save_base_with_outliers(folder, peak=51_500):
    """The base shape, in which layer 15 writes `peak` into channel 251 of DELIMITER tokens, as in gte-modernbert."""
    model = randomise(ModernBertModel(ModernBertConfig()), sharpness=1.0, update=0.3)
    mlp, inner = model.layers[15].mlp, model.config.intermediate_size
    direction = model.embeddings(torch.tensor([[DELIMITER]]))[0, 0]
    mlp.Wi.weight[0] = mlp.Wi.weight[inner] = direction / 8
    mlp.Wo.weight[:, 0] = 0
    seen = []
    hook = mlp.Wo.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, :, 0].max()))
    model(torch.tensor([[*range(100, 130), DELIMITER]]))
    hook.remove()
    mlp.Wo.weight[251, 0] = peak / seen[0]
    # As in the published models, later norms all but ignore that channel.
    for name, gain in model.named_parameters():
        if name == "final_norm.weight" or (name.endswith("norm.weight") and name[:9] >= "layers.16" and name[8] != "."):
            gain[251] = 0.01
    model.save_pretrained(folder)
    return Path(folder)


def save_sentence(
    folder,
    encoder,
    pooling="mean",
    normalize=False,
    max_seq_length=None,
    steps=(),
    kind="SentenceTransformer",
    include_prompt=True,
    **options,
):
    import sentence_transformers
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    transformer = Transformer(str(encoder), max_seq_length=max_seq_length)
    modules = [transformer, Pooling(transformer.get_embedding_dimension(), pooling, include_prompt)]
    modules += [*randomise(torch.nn.Sequential(*steps)), *[Normalize()] * normalize]
    getattr(sentence_transformers, kind)(modules=modules, device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return Path(folder)


def save_like_granite(folder):
    """Granite's widths, length, precision and pooling, with fewer layers, random weights and the small vocabulary."""
    encoder = save_small(folder / "encoder", dtype=torch.bfloat16, max_position_embeddings=8192, **GRANITE_WIDTHS)
    return save_sentence(folder / "granite", encoder, "cls")


def edit_json(path, remove=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps({**content, **changes}))


def sentence_oracle(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device=ORACLE_DEVICE, model_kwargs={"dtype": torch.float32})


def in_eight_bits(rows, precision):
    scale = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / {"int8": 127, "fp8": 448}[precision]
    return scale * ((rows / scale).round() if precision == "int8" else (rows / scale).to(torch.float8_e4m3fn).float())


class Oracle:
    """transformers in FP32, one sequence at a time, so that no padding or packing is involved.

    With `rounding`, both inputs of every linear layer are first rounded to that 8-bit type, with a scale for each row.
    """

    def __init__(self, folder, rounding=None):
        self.model = AutoModel.from_pretrained(folder, dtype=torch.float32).to(ORACLE_DEVICE).eval()
        self.known = {}
        for layer in self.model.modules():
            if rounding and isinstance(layer, torch.nn.Linear):
                layer.weight.data = in_eight_bits(layer.weight.data, rounding)
                layer.register_forward_pre_hook(lambda _, inputs: in_eight_bits(inputs[0], rounding))

    def __call__(self, ids):
        ids = np.asarray(ids, np.int64)
        if ids.tobytes() not in self.known:
            self.known[ids.tobytes()] = self._run(ids)
        return self.known[ids.tobytes()]

    def nudged(self, ids, seed):
        """The result when every embedding is off by about 0.03%."""
        generator = torch.Generator(ORACLE_DEVICE).manual_seed(seed)

        def nudge(_module, _inputs, rows):
            return rows * torch.empty_like(rows).normal_(1, 3e-4, generator=generator)

        with self.model.embeddings.register_forward_hook(nudge):
            return self._run(np.asarray(ids, np.int64))

    @torch.no_grad()
    def _run(self, ids):
        if REHEARSAL:
            # Nothing is compared with it, and real sizes would take a CPU hours.
            return np.ones((len(ids), self.model.config.hidden_size), np.float32)
        return self.model(torch.from_numpy(ids)[None].to(ORACLE_DEVICE)).last_hidden_state[0].cpu().numpy()


def replace_tensor(folder, name, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file({**tensors, name: change(tensors[name])}, folder / "model.safetensors")


def save_header(folder, **config):
    """The base shape, with changes, as a sparse file, for what reads only the header."""
    with torch.device("meta"):
        tensors = ModernBertModel(ModernBertConfig(**config)).state_dict()
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(text)) + text) + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
