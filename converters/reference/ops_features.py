"""The ops of ai.onnx.ml that prepare features. Each gives float32, whatever it takes."""

from collections.abc import Sequence

import numpy as np

from ..backend import Array
from .corrections import ML, Call, choose, corrects


@corrects("Normalizer", domain=ML)
def normalizer(call: Call, x: Array, *, norm: str = "MAX") -> Array:
    """MAX divides by the greatest value, and not by the greatest magnitude. A row whose norm is 0 stays as it is."""
    x = x.astype(np.float32)
    norms = {"MAX": x.max(axis=-1, initial=-np.inf), "L1": np.abs(x).sum(axis=-1), "L2": np.sqrt((x * x).sum(axis=-1))}
    divisor = choose(norms, norm)[..., None]
    return np.asarray(x / np.where(divisor == 0, np.float32(1), divisor))


@corrects("Scaler", domain=ML)
def scaler(call: Call, x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    return np.asarray((x - np.array(offset, np.float32)) * np.array(scale, np.float32), np.float32)


@corrects("OneHotEncoder", domain=ML)
def one_hot_encoder(
    call: Call, x: Array, *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Array:
    hot = (
        x[..., None] == np.array(cats_strings, object) if cats_strings else x.astype(np.int64)[..., None] == cats_int64s
    )
    if not (zeros or hot.any(axis=-1).all()):
        raise ValueError("a value is in no category")
    return np.asarray(hot, np.float32)
