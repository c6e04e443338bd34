"""The fastest peers that are known, with their times in µs. They were timed apart, on the same kind of card."""

_FA4, _FP8 = "FlashAttention-4 and QuACK", "compiled FP8"
_FA3, _FLASHINFER, _SSD = "compiled FP8 and FlashAttention-3", "FlashInfer", "a fused Triton scan"

FASTEST: dict[str, tuple[str, float]] = {
    **{f"mbert-{kind}64x512": (_FA4, 19823) for kind in ("", "bf16-")},
    **{f"mbert-{kind}64x512": (_FP8, 16167) for kind in ("int8-", "fp8-")},
    **{f"mbert-{kind}ragged": (_FA4, 22795) for kind in ("", "int8-", "fp8-")},
    **{f"mbert-{kind}1x32": ("`max-autotune`", 752) for kind in ("", "int8-", "fp8-")},
    "mbert-4x8192": (_FA4, 31802),
    "flux-fp8-4608": (_FA3, 1320),
    "flux-fp8-1536": (_FA3, 424),
    "flux-portable-4608": ("FlashAttention-2 and Triton", 3165),
    "gdn-prefill-8192": (_FLASHINFER, 359),
    "gdn-prefill-8x2048": (_FLASHINFER, 286),
    "gdn-decode-64": ("vLLM's ReplaySSM", 83.5),
    "gdn-replay-64": ("SGLang's ReplaySSM", 226),
    "ssd-8x2048": (_SSD, 728),
    "ssd-1x8192": (_SSD, 216),
    "ssd-1x512": (_SSD, 33.2),
    "ssd-decode-64": ("vLLM's ReplaySSM", 106),
}
