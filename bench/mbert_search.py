"""What each precision does to searches with granite's trained weights, as more fields of its `64x512` row."""

import torch
from sentence_transformers import SentenceTransformer

import inlay
from mbert_data import GRANITE, published, search_agreement, search_texts
from mbert_rows import TOLERANCES, row_name
from timing import Rows


def rows(_with_peer: bool) -> Rows:
    folder, texts = published(GRANITE), search_texts()
    reference = SentenceTransformer(str(folder), device="cuda", model_kwargs={"dtype": torch.float32}).encode(texts)
    for precision in TOLERANCES:
        with inlay.Encoder(folder, "cuda", precision) as encoder:
            cosine, shared = search_agreement(encoder.encode(texts), reference)
        yield row_name(precision, "64x512"), {"least_cosine": cosine, "shared_of_top_10": shared}
