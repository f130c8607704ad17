"""examples/grpo, on a tiny model with random weights and a token for each character."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/grpo/grpo.py"
STEPS = 60


@pytest.fixture
def model(tmp_path):
    vocabulary = {each: i for i, each in enumerate(sorted(set("What is plus?0123456789#")))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="#", chat_template="{{ messages[0].content }}"
    ).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        dtype="bfloat16",
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("flags", [[], ["--vllm"]], ids=["transformers", "vllm"])
def test_the_reward_rises_while_a_generator_is_killed_and_replaced(model, flags):
    command = [sys.executable, EXAMPLE, f"--model={model}", f"--steps={STEPS}", "--rate=3e-3"]
    printed = subprocess.check_output([*command, *flags], text=True, timeout=900)
    steps = re.findall(r"^step \d+: reward (\S+) from (\d) generators$", printed, re.M)
    rewards, generators = [float(each[0]) for each in steps], [int(each[1]) for each in steps]
    print(rewards)
    assert generators == [1 if step == STEPS // 2 else 2 for step in range(1, STEPS + 1)]
    # Chance gives 0.25, with a deviation of 0.03 over three steps. Any digit at all gives 0.5.
    assert sum(rewards[:3]) / 3 < 0.42 < sum(rewards[-10:]) / 10
