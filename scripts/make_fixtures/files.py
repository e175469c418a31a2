"""Writes GGUF files."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from . import text
from .blocks import Tensor, layout


def write(
    folder: Path,
    name: str,
    architecture: str,
    keys: dict[str, Any],
    shards: list[dict[str, Tensor]],
    seeing: bool = False,
) -> str:
    """Returns the name of the first file. `keys` lack the architecture's prefix."""
    count = len(shards)
    names = [f"{name}-{index + 1:05}-of-{count:05}.gguf" if count > 1 else f"{name}.gguf" for index in range(count)]
    for index, tensors in enumerate(shards):
        writer = gguf.GGUFWriter(folder / names[index], architecture)
        if index == 0:
            writer.add_name(name)
            for key, value in keys.items():
                add_key(writer, f"{architecture}.{key}", value)
            text.describe(writer, seeing)
        if count > 1:
            writer.add_uint16("split.no", index)
            writer.add_uint16("split.count", count)
            writer.add_int32("split.tensors.count", sum(map(len, shards)))
        finish(writer, tensors)
    return names[0]


def finish(writer: Any, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        # Signed bytes make the writer take the shape and type as given.
        kind: Any = layout(tensor.kind)[0]
        writer.add_tensor(name, tensor.stored.view(np.int8), raw_shape=tensor.values.shape, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_key(writer: Any, key: str, value: Any) -> None:
    kinds = gguf.GGUFValueType
    if isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
    else:
        writer.add_key_value(key, value, kinds.UINT32 if isinstance(value, int) else kinds.get_type(value))
