"""Writes blocks.gguf: random blocks of each type, and the values that PyPI's `gguf` decodes from them.

pip install gguf==0.19.0 && python crates/formats/tests/make_blocks.py
"""

import random
from pathlib import Path

import gguf
import numpy as np

SCALAR_TYPES = "F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K"
CODEBOOK_TYPES = "IQ4_NL IQ4_XS IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_M IQ1_S MXFP4 NVFP4"
VALUES = 768


def finite_block(kind: gguf.GGMLQuantizationType, source: random.Random) -> bytes:
    while True:
        block = source.randbytes(gguf.GGML_QUANT_SIZES[kind][1])
        with np.errstate(all="ignore"):
            if np.isfinite(gguf.dequantize(np.frombuffer(block, np.uint8), kind)).all():
                return block


def main() -> None:
    source = random.Random(1)
    writer = gguf.GGUFWriter(Path(__file__).with_name("blocks.gguf"), "blocks")
    for name in SCALAR_TYPES.split() + CODEBOOK_TYPES.split():
        kind = gguf.GGMLQuantizationType[name]
        count = VALUES // gguf.GGML_QUANT_SIZES[kind][0]
        blocks = np.frombuffer(b"".join(finite_block(kind, source) for _ in range(count)), np.uint8)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        writer.add_tensor(f"{name}.values", gguf.dequantize(blocks, kind))

    # A block of zeros, a block whose codes fall on halves, then noise.
    halves = [127.0] + [index - 15.5 for index in range(31)]
    plain = np.array([0.0] * 32 + halves + [source.gauss(0, 1) for _ in range(VALUES)], np.float32)
    writer.add_tensor("plain", plain)
    for name in ["F32", "F16", "BF16", "Q8_0"]:
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(f"plain.{name}", gguf.quantize(plain, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
