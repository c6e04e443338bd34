"""The forward pass of ModernBERT's base shape in f16, from token ids to token embeddings."""

import copy
import tempfile
from contextlib import ExitStack
from functools import partial

import torch
from transformers import ModernBertConfig, ModernBertModel

from inlay import _native as native
from inlay._device import create_runtime
from inlay._native import lib
from mbert_peer import packed_forward
from timing import PORTABLE, Row, Rows, checked_error, current_stream, graph_us

BATCHES = {
    "64x512": [512] * 64,
    "ragged": [16 + index * 197 % 497 for index in range(128)],
    "4x8192": [8192] * 4,
    "1x32": [32],
}
# Timed without the peer, to show that nothing depends on the round sizes above.
NEIGHBOURS = {"65x500": [500] * 65, "4x8001": [8001] * 4, "1x37": [37]}
TOLERANCE = 0.02


class Engine:
    """One engine in PyTorch's memory, called through the C ABI."""

    def __init__(self, folder: str, cleanup: ExitStack, **fields: int) -> None:
        source = native.make(native.mbert_model_config, folder=folder, device=native.DEVICES["cuda"], load_tokenizer=0)
        model = lib.mbert_model_open(source)
        cleanup.callback(lib.mbert_model_destroy, model)
        self.weights = torch.empty(lib.mbert_model_weights_size(model), dtype=torch.uint8, device="cuda")
        lib.mbert_model_load(model, self.weights.data_ptr(), len(self.weights), None)
        runtime = create_runtime(None, cleanup)
        config = native.make(native.mbert_config, model=model, runtime=runtime, max_tokens=40_000, **fields)
        self.workspace = torch.empty(lib.mbert_workspace_size(config), dtype=torch.uint8, device="cuda")
        self.handle = lib.mbert_create(config, self.workspace.data_ptr(), len(self.workspace))
        cleanup.callback(lib.mbert_destroy, self.handle)

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
        buffers = {"token_ids": ids.data_ptr(), "offsets": offsets.data_ptr(), "token_embeddings": out.data_ptr()}
        args = native.make(native.mbert_forward_args, tokens=len(ids), sequences=len(offsets) - 1, **buffers)
        lib.mbert_forward(self.handle, args, current_stream())


def measure(model: ModernBertModel, engines: dict[str, Engine], lengths: list[int], with_peer: bool) -> Row:
    """One set of inputs suffices: the weights alone are six times the L2 cache."""
    ids = torch.randint(model.config.vocab_size, [sum(lengths)], dtype=torch.int32, device="cuda")
    offsets = torch.tensor([0, *lengths]).cumsum(0).cuda()
    reference = torch.cat([model(sequence[None]).last_hidden_state[0] for sequence in ids.split(lengths)])
    row: Row = {"tokens": len(ids)}
    for name, engine in engines.items():
        out = torch.full_like(reference, torch.nan)
        row[f"{name}_us"] = graph_us([partial(engine.forward, ids, offsets, out)])
        row["error" if name == "ours" else f"{name}_error"] = checked_error(out, reference, TOLERANCE)
    if with_peer:
        peer = partial(packed_forward(copy.deepcopy(model).half(), lengths), ids)
        row |= {"peer_us": graph_us([peer]), "peer_error": checked_error(peer(), reference, TOLERANCE)}
    return row


def rows(with_peer: bool) -> Rows:
    with torch.device("cuda"):
        model = ModernBertModel(ModernBertConfig()).eval()
    for tensor in model.parameters():
        tensor.copy_((tensor.normal_(std=0.02) + (tensor.ndim == 1)).half())
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        model.save_pretrained(folder)
        ours, portable = Engine(folder, cleanup), Engine(folder, cleanup, **PORTABLE)
        for name, lengths in (BATCHES | NEIGHBOURS).items():
            engines = {"ours": ours, "portable": portable} if name == "64x512" else {"ours": ours}
            yield f"mbert-{name}", measure(model, engines, lengths, with_peer and name in BATCHES)
