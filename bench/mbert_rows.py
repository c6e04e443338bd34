"""The forward pass of ModernBERT's base shape, from token ids to token embeddings."""

import copy
import tempfile
from contextlib import ExitStack
from functools import partial

import torch
from sentence_transformers import SentenceTransformer
from transformers import ModernBertConfig, ModernBertModel

import inlay
from inlay import _native as native
from inlay._device import create_runtime
from inlay._native import lib
from inlay._text_engine import Floats
from mbert_peer import Parts, packed_forward
from tests.oracles.search import GRANITE, published, search_agreement, search_texts
from tests.portable_path import PORTABLE
from timing import Row, Rows, checked_error, current_stream, graph_us, wall_us

BATCHES = {
    "64x512": [512] * 64,
    "ragged": [16 + index * 197 % 497 for index in range(128)],
    "4x8192": [8192] * 4,
    "1x32": [32],
}
# Timed without the peer, to show that nothing depends on the round sizes above.
NEIGHBOURS = {"65x500": [500] * 65, "4x8001": [8001] * 4, "1x37": [37]}
EIGHT_BIT_BATCHES = ["64x512", "ragged", "1x32", "65x500"]
CAPACITY = 40_000
TOLERANCES = {"f16": 0.001, "bf16": 0.01, "f32": 1e-5, "tf32": 0.001, "int8": 0.05, "fp8": 0.12}
PEER_TOLERANCE = 0.005


def opened(folder: str, precision: str, cleanup: ExitStack) -> int:
    source = native.make(native.mbert_model_config, folder=folder, device=native.DEVICES["cuda"], load_tokenizer=0)
    source.precision = native.PRECISIONS[precision]
    model: int = lib.mbert_model_open(source)
    cleanup.callback(lib.mbert_model_destroy, model)
    return model


def load(folder: str, precision: str, weights: torch.Tensor) -> None:
    with ExitStack() as cleanup:
        lib.mbert_model_load(opened(folder, precision, cleanup), weights.data_ptr(), len(weights), None)


class Engine:
    """One engine in PyTorch's memory, called through the C ABI."""

    def __init__(self, folder: str, cleanup: ExitStack, precision: str, **fields: int) -> None:
        model, self.precision = opened(folder, precision, cleanup), precision
        self.weights = torch.empty(lib.mbert_model_weights_size(model), dtype=torch.uint8, device="cuda")
        lib.mbert_model_load(model, self.weights.data_ptr(), len(self.weights), None)
        runtime = create_runtime(None, cleanup)
        config = native.make(native.mbert_config, model=model, runtime=runtime, max_tokens=CAPACITY, **fields)
        self.workspace = torch.empty(lib.mbert_workspace_size(config), dtype=torch.uint8, device="cuda")
        self.handle = lib.mbert_create(config, self.workspace.data_ptr(), len(self.workspace))
        cleanup.callback(lib.mbert_destroy, self.handle)

    def forward(
        self, ids: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor, field: str = "token_embeddings"
    ) -> None:
        buffers = {"token_ids": ids.data_ptr(), "offsets": offsets.data_ptr(), field: out.data_ptr()}
        args = native.make(native.mbert_forward_args, tokens=len(ids), sequences=len(offsets) - 1, **buffers)
        lib.mbert_forward(self.handle, args, current_stream())


class Work:
    """One batch with its reference. One set of inputs suffices: the weights alone are several times the L2 cache."""

    def __init__(self, model: ModernBertModel, lengths: list[int]) -> None:
        self.model, self.lengths = model, lengths
        self.ids = torch.randint(model.config.vocab_size, [sum(lengths)], dtype=torch.int32, device="cuda")
        self.offsets = torch.tensor([0, *lengths]).cumsum(0).cuda()
        self.reference = torch.cat([model(ids[None]).last_hidden_state[0] for ids in self.ids.split(lengths)])

    def measure(self, **engines: Engine) -> Row:
        row: Row = {"tokens": len(self.ids)}
        for name, engine in engines.items():
            out = torch.full_like(self.reference, torch.nan)
            row[f"{name}_us"] = graph_us([partial(engine.forward, self.ids, self.offsets, out)])
            error = checked_error(out, self.reference, TOLERANCES[engine.precision])
            row["error" if name == "ours" else f"{name}_error"] = error
        return row

    def measure_peer(self) -> Row:
        peer = partial(packed_forward(copy.deepcopy(self.model).half(), self.lengths, Parts()), self.ids)
        return {"peer_us": graph_us([peer]), "peer_error": checked_error(peer(), self.reference, PEER_TOLERANCE)}


def costs(folder: str, engine: Engine, granite: Floats) -> Row:
    """What a precision takes in memory and to load, and what it does to searches with real weights."""
    with inlay.Encoder(published(GRANITE), "cuda", engine.precision) as encoder:
        cosine, shared = search_agreement(encoder.encode(search_texts()), granite)
    return {
        "precision": engine.precision,
        "weights_bytes": len(engine.weights),
        "load_us": wall_us(partial(load, folder, engine.precision, torch.empty_like(engine.weights)), 3),
        "workspace_bytes_per_token": len(engine.workspace) // CAPACITY,
        "least_cosine": cosine,
        "shared_of_top_10": shared,
    }


def precision_rows(folder: str, precision: str, works: dict[str, Work], granite: Floats) -> Rows:
    names = list(works) if precision == "f16" else EIGHT_BIT_BATCHES if "8" in precision else ["64x512"]
    with ExitStack() as cleanup:
        ours = Engine(folder, cleanup, precision)
        portable = {"portable": Engine(folder, cleanup, precision, **PORTABLE)} if precision in ("f16", "int8") else {}
        yield names[0], works[names[0]].measure(ours=ours, **portable) | costs(folder, ours, granite)
        for name in names[1:]:
            yield name, works[name].measure(ours=ours)


def random_model() -> ModernBertModel:
    """In f32, with values that f16 holds."""
    with torch.device("cuda"):
        model = ModernBertModel(ModernBertConfig()).eval()
    for tensor in model.parameters():
        tensor.copy_((tensor.normal_(std=0.02) + (tensor.ndim == 1)).half())
    return model


def rows(with_peer: bool) -> Rows:
    model = random_model()
    granite = SentenceTransformer(str(published(GRANITE)), device="cuda", model_kwargs={"dtype": torch.float32})
    granite_vectors = granite.encode(search_texts())
    works = {name: Work(model, lengths) for name, lengths in (BATCHES | NEIGHBOURS).items()}
    peers = {name: works[name].measure_peer() for name in BATCHES if with_peer}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for precision in TOLERANCES:
            for name, row in precision_rows(folder, precision, works, granite_vectors):
                # The peer is in f16, which is no match for f32.
                peer = {} if "32" in precision else peers.get(name, {})
                yield f"mbert-{name}" if precision == "f16" else f"mbert-{precision}-{name}", row | peer
