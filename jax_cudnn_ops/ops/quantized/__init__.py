"""Eight-bit inference: `quantize`, and convolutions of int8 and FP8."""
