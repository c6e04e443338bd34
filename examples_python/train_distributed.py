"""Trains a byte-level Mamba-3 model on several GPUs, or CPU processes, and goes on from its own file if there is one.

torchrun --nproc-per-node 2 train_distributed.py TEXT OUT.safetensors
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

from inlay import mamba3

SHAPE = mamba3.Shape(128, 2, head_size=32, state_size=32, vocabulary_size=256, logits_size=256)
SEQUENCES, LENGTH = 16, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available() and not options.cpu
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank, ranks, text = dist.get_rank(), dist.get_world_size(), torch.tensor(list(options.text.read_bytes()))
    if len(text) <= LENGTH or ranks > SEQUENCES:
        parser.error(f"it takes a text of more than {LENGTH} bytes, and at most {SEQUENCES} ranks")

    # Every rank starts from the same seed, and so from the same weights.
    trainer = mamba3.Trainer(SHAPE, device, seed=0, max_tokens=SEQUENCES * LENGTH, max_gradient_norm=1)
    if options.out.exists():
        trainer.resume(options.out)
    for step in range(trainer.report().steps, options.steps):
        starts = torch.randint(len(text) - LENGTH, [SEQUENCES, 1], generator=torch.Generator().manual_seed(step))
        windows = text[starts[rank::ranks] + torch.arange(LENGTH + 1)].to(device)
        trainer.forward(windows[:, :-1])
        loss = trainer.backward(windows[:, 1:], scale=len(windows) / SEQUENCES)
        dist.all_reduce(trainer.gradients)
        trainer.update()
        if rank == 0 and (step % 100 == 99 or step == options.steps - 1):
            print(f"step {step + 1}: loss {float(loss):.3f}")
            trainer.save(options.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
