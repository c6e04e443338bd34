"""`python -m inlay image`: a prompt to a PNG file."""

import argparse
import itertools
import os
import secrets
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .flux import Pipeline


def png(pixels: NDArray[np.uint8]) -> bytes:
    def chunk(content: bytes) -> bytes:
        """Its first four bytes are its type."""
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width, _ = pixels.shape
    # Each row starts with its filter, which is none.
    rows = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]))


def _side(text: str) -> int:
    if not text.isdecimal() or int(text) % 16 or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of 16")
    return int(text)


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="diffusers' folder of a FLUX.1 pipeline, or owner/name on the hub")
    command.add_argument("prompt")
    command.add_argument("-o", "--output", type=Path, metavar="FILE.png", help="by default a new image-N.png")
    command.add_argument("--width", type=_side, default=1024)
    command.add_argument("--height", type=_side, default=1024)
    command.add_argument("--steps", type=int, help="by default 28, or 4 for schnell")
    command.add_argument("--guidance", type=float, default=3.5)
    command.add_argument("--seed", type=int, help="by default a random one, which is printed")
    command.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    command.add_argument("--precision", help="the transformer's: bf16, f16 or fp8, and on the CPU also f32")
    for part in ("clip", "t5", "transformer", "vae"):
        command.add_argument(f"--{part}", metavar="PATH", help=f"a file that replaces the pipeline's {part}")
    command.add_argument("--lora", action="append", default=[], metavar="FILE", help="is merged at full strength")
    command.add_argument("--skip-text-encoder-loras", action="store_true", help="loads a LoRA without such keys")


def _free_name() -> Path:
    return next(path for number in itertools.count(1) if not (path := Path(f"image-{number}.png")).exists())


def run(options: argparse.Namespace) -> None:
    from tqdm.auto import tqdm  # a host's own Python, such as Blender's, may lack it

    named = options.output and options.output.expanduser()
    output = named or _free_name()
    if output.suffix.lower() != ".png":
        raise ValueError(f"--output is {output}; it must end in .png")
    if (
        output.is_dir()
        or not output.parent.is_dir()
        or not os.access(output if output.exists() else output.parent, os.W_OK)
    ):
        raise OSError(f"cannot write {output}; name a file in a folder that exists and is writable")
    seed = secrets.randbits(32) if options.seed is None else options.seed
    parts = {part: path for part in ("clip", "t5", "transformer", "vae") if (path := getattr(options, part))}
    sizes, loras = (options.width, options.height, options.steps), dict.fromkeys(options.lora, 1.0)
    # One image reads each part once either way, and in turn they need the least memory.
    pipeline = Pipeline(
        options.model,
        options.device,
        options.precision,
        parts=parts,
        loras=loras,
        skip_text_encoder_loras=options.skip_text_encoder_loras,
        load_in_turn=True,
    )
    with pipeline, tqdm(unit="step") as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            bar.refresh()

        pixels = pipeline.generate(options.prompt, *sizes, options.guidance, seed=seed, progress=show)
    # Another run may have taken the name meanwhile.
    output = named or _free_name()
    output.write_bytes(png(pixels))
    print(f"Wrote {output} with seed {seed}")
