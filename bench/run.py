"""Times the library beside its peers, checks every result, and updates the file of results."""

import argparse
import importlib
import json
import os
import platform
from pathlib import Path

import torch

# The module and the function that give each suite's rows.
SUITES = {
    "mbert": ("mbert_rows", "rows"),
    "mbert-text": ("mbert_text", "gpu_rows"),
    "flux": ("flux_rows", "rows"),
    "flux-step": ("flux_step_rows", "rows"),
    "flux-patch": ("flux_patch_rows", "rows"),
    "flux-text": ("flux_image_rows", "text_rows"),
    "flux-image": ("flux_image_rows", "image_rows"),
    "flux-vae": ("flux_vae_rows", "rows"),
    "gdn": ("gdn_rows", "rows"),
    "ssd": ("ssd_rows", "rows"),
    "m3": ("mamba3_rows", "rows"),
    "m3-train": ("mamba3_training_rows", "rows"),
    "lm": ("lm_rows", "rows"),
    "fastest": ("fastest_peers", "rows"),
    "drafts": ("lm_drafts", "gpu_rows"),
    "cpu": ("cpu_rows", "rows"),
    "cpu-agents": ("agent_rows", "rows"),
    "cpu-text": ("mbert_text", "cpu_rows"),
    "cpu-drafts": ("lm_drafts", "cpu_rows"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all but the CPU's")
    parser.add_argument(
        "--results", type=Path, default=Path(__file__).with_name("results"), help="the folder to update"
    )
    parser.add_argument(
        "--no-peer", action="store_true", help="keep the peers' recorded times, since they compile slowly"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    torch.set_grad_enabled(False)
    for suite in options.suites or [name for name in SUITES if not name.startswith("cpu")]:
        torch.manual_seed(0)
        if suite.startswith("cpu"):
            name, hardware = "cpu", f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
        else:
            hardware = torch.cuda.get_device_name()
            name = "h100" if "H100" in hardware else hardware.lower().replace(" ", "-")
        name += "-fastest" if suite == "fastest" else ""
        name = "drafts" if suite.endswith("drafts") else name
        path, (module, function) = options.results / f"{name}.json", SUITES[suite]
        for key, row in getattr(importlib.import_module(module), function)(not options.no_peer):
            print(key, row, flush=True)
            results = json.loads(path.read_text()) if path.exists() else {}
            kept = {
                field: value
                for field, value in results.get(key, {}).items()
                if options.no_peer and field.startswith("peer")
            }
            results[key] = kept | row | {"hardware": hardware, "torch": torch.__version__}
            path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
