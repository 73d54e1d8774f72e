"""Real architectures with random weights, and the masks that their users give them.

    model, inputs = CASES["llama_left_padded_sdpa"]("tiny")

Every case is seeded, float32, two layers deep, and downloads nothing. "tiny" is for tests. "bench" has
8 heads of 64, and realistic lengths and padding.
"""

import torch

from tests.zoo import diffusion, language, plain  # noqa: F401 (they register their cases)
from tests.zoo.common import CASES, main_output

__all__ = ["CASES", "comparable", "eager_output"]


def comparable(name, output, inputs):
    """The part of a case's output on which eager and any compiled run should agree."""
    result = main_output(output)
    # Eager's nested tensors leave zeros at padded positions, which no compiled run does.
    return result[~inputs["src_key_padding_mask"]] if name.endswith("_nested") else result


def eager_output(name, model, inputs):
    # In the flex cases transformers calls torch.compile itself.
    with torch.compiler.set_stance("force_eager"):
        return comparable(name, model(**inputs), inputs)
