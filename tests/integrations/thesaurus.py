"""A checkpoint whose only knowledge is a list of related words, for testing searches without trained weights."""

import tokenizers
import torch
from transformers import ModernBertModel

from tests.mbert.checkpoints import GRANITE_WIDTHS, framed, save_sentence, save_small

# Model-written, for the queries of blender_scenarios.py.
MEANINGS = [
    "[CLS]",
    "sit chair stool",
    "food refrigerator",
    "instrument guitar trumpet",
    "metal gold",
    "planets solar",
    "photographs camera",
    "rowing boat",
    "cooking cookware",
    "oxidised rust",
    "sleeping campsite",
    "cloth fabric",
    "fruit banana",
    "weapon sword",
    "armoury",
]


@torch.no_grad()
def save_thesaurus(folder):
    """Each meaning has a channel, and other words are zeros. The layers add nothing, but take their usual time."""
    encoder = save_small(folder / "encoder", **GRANITE_WIDTHS)
    vocabulary = {"[PAD]": 0, "[CLS]": 1, "[SEP]": 2, "[MASK]": 3, "[UNK]": 4}
    model = ModernBertModel.from_pretrained(encoder)
    for tensor in model.parameters():
        tensor.fill_(tensor.ndim == 1)
    for channel, related in enumerate(MEANINGS):
        for word in related.split():
            model.embeddings.tok_embeddings.weight[vocabulary.setdefault(word, len(vocabulary)), channel] = 1
    model.save_pretrained(encoder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    framed(tokenizer).save_pretrained(encoder)
    return save_sentence(folder / "thesaurus", encoder)
