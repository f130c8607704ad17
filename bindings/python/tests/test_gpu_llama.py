"""A Llama with random weights, from fp32 in one process to bf16 in another.

On a GPU it has the shapes of Llama 3 8B, and needs about 66 GB. test_torch_layouts.py runs the same
steps on a small one in host memory.
"""

import importlib.util
import os

import pytest
from llama import EIGHT_BILLION, check_logits_after_a_cast_and_a_delta

if not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
    pytest.skip("needs a GPU and PyTorch", allow_module_level=True)


def test_llama_8b_gives_equal_logits_after_a_cast_and_a_delta(secret):
    check_logits_after_a_cast_and_a_delta(EIGHT_BILLION, "cuda", secret)
