"""A host of the `lm_chat_` calls. It imports neither PyTorch nor pytest."""

import ctypes
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from inlay import _native as native
from inlay import _prompts as prompts
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.client import CPU, Buffer
from tests.lm.labs import open_model

END_NAMES = {number: name for name, number in native.ENDS.items()}


@dataclass
class Polled:
    piece: str
    text: str
    ids: list
    end: str
    prompt_tokens: int
    reused_tokens: int
    drafted_tokens: int = field(compare=False)
    accepted_tokens: int = field(compare=False)

    @classmethod
    def of(cls, reply):
        """Decoding fails unless each text is whole characters."""

        def text(name):
            start = ctypes.c_void_p.from_buffer(reply, getattr(native.lm_reply, name).offset).value
            raw = ctypes.string_at(start, getattr(reply, f"{name}_bytes") + 1)
            assert raw[-1] == 0
            return raw[:-1].decode()

        ids = ctypes.cast(reply.token_ids, ctypes.POINTER(ctypes.c_int32))[: reply.token_count]
        counts = reply.prompt_tokens, reply.reused_tokens, reply.drafted_tokens, reply.accepted_tokens
        return cls(text("piece"), text("text"), ids, END_NAMES[reply.end], *counts)


def prompt_of(given, **fields):
    """From a text, from messages or from ids."""
    if isinstance(given, str):
        return prompts.of_text(given, **fields)
    if len(given) and isinstance(given[0], dict):
        return prompts.of_messages(given, **{"variables": None, **fields})
    return prompts.of_ids(np.array(given, np.int32))


class Words(ExitStack):
    """A model that is only opened."""

    def __init__(self, folder, backend=CPU, load_tokenizer=1, **fields):
        super().__init__()
        self.model = open_model(folder, backend, load_tokenizer=load_tokenizer, **fields)
        self.callback(lib.lm_model_destroy, self.model)
        self.info = native.get_info(native.lm_model_info, lib.lm_model_get_info, self.model)

    def tokenize(self, given, **fields):
        prompt = given if isinstance(given, native.lm_prompt) else prompt_of(given, **fields)
        ids = np.empty(lib.lm_tokenize(self.model, prompt, None, 0), np.int32)
        assert lib.lm_tokenize(self.model, prompt, ids.ctypes.data, ids.size) == ids.size
        return ids.tolist()

    def detokenize(self, ids, keep_special=True):
        ids = np.array(ids, np.int32)
        given = self.model, ids.ctypes.data, ids.size, keep_special
        text = ctypes.create_string_buffer(b"?" * (lib.lm_detokenize(*given, None, 0) + 1))
        length = lib.lm_detokenize(*given, text, len(text) - 1)
        assert text.raw[length:] == b"\0\0"
        return text.raw[:length].decode()

    def end_tokens(self):
        ids = (ctypes.c_int32 * 8)()
        return ids[: lib.lm_model_end_tokens(self.model, ids, len(ids))]

    def sampling(self):
        sampling = native.lm_sampling()
        lib.lm_model_get_sampling(self.model, sampling)
        return sampling


class Chat(Words):
    """Its memory starts as NaN. `config` has fields of lm_config."""

    def __init__(self, folder, backend=CPU, load_tokenizer=1, multi_token_head=0, **config):
        ExitStack.__init__(self)
        with ExitStack() as cleanup:
            words = cleanup.enter_context(Words(folder, backend, load_tokenizer, multi_token_head=multi_token_head))
            self.model, self.info = words.model, words.info
            self.device, size = Device(backend.engine_device, cleanup), lib.lm_model_weights_size(self.model)
            self.stream = self.device.create_stream()
            lib.lm_model_load(self.model, self.device.allocate(size), size, self.stream)
            config = {"max_tokens": 64, "max_sequences": 4, "max_context": 256, **backend.limits, **config}
            self.config = native.make(
                native.lm_config, model=self.model, runtime=create_runtime(None, cleanup), **config
            )
            self.memory = Buffer(self.device, lib.lm_chat_memory_size(self.config))
            cleanup.callback(self.memory.check_guards)
            self.chat = lib.lm_chat_create(self.config, self.memory.address, self.memory.size)
            cleanup.callback(lib.lm_chat_destroy, self.chat)
            self.push(cleanup.pop_all())

    def begin(self, conversation, given, **options):
        prompt = given if isinstance(given, native.lm_prompt) else prompt_of(given)
        turn = prompts.turn(self.info.vocabulary_size, **{"seed": 0, **options})
        lib.lm_chat_begin(self.chat, conversation, prompt, turn)

    def step(self, budget):
        """One whole frame."""
        tokens = lib.lm_chat_step(self.chat, budget, self.stream)
        lib.inlay_stream_wait(self.device.handle, self.stream)
        return tokens

    def drain(self, budget=2**40):
        """How many tokens each step took, until there was nothing to do."""
        return list(iter(lambda: self.step(budget), 0))

    def poll(self, conversation):
        reply = native.lm_reply()
        lib.lm_chat_poll(self.chat, conversation, reply, ctypes.sizeof(reply))
        return Polled.of(reply)

    def wait(self, conversation):
        reply = native.lm_reply()
        lib.lm_chat_wait(self.chat, conversation, reply, ctypes.sizeof(reply), self.stream)
        return Polled.of(reply)

    def ask(self, conversation, given, **options):
        self.begin(conversation, given, **options)
        self.drain()
        return self.poll(conversation)

    def cancel(self, conversation):
        lib.lm_chat_cancel(self.chat, conversation)

    def save(self, conversation):
        saved = ctypes.create_string_buffer(lib.lm_chat_save(self.chat, conversation, None, 0, self.stream))
        assert lib.lm_chat_save(self.chat, conversation, saved, len(saved), self.stream) == len(saved)
        return saved.raw

    def load(self, conversation, saved):
        lib.lm_chat_load(self.chat, conversation, saved, len(saved), self.stream)
