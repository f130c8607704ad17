"""The generator of `grpo.py --vllm`. Its weights come through vLLM's own weight-transfer API."""

from collections.abc import Callable
from typing import Any

import covey
import torch.distributed as dist
from covey.actor import endpoint
from covey.vllm import CoveyTrainerInitInfo
from grpo import GROUP, NEW_TOKENS, Generator
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.clients import LLMWeightSyncClient


class MeshClient:
    """vLLM's VLLMWeightSyncClient, whose every method goes to all the generators."""

    def __init__(self, generators: Any) -> None:
        self.generators = generators

    def __getattr__(self, method: str) -> Callable[..., object]:
        return lambda *arguments: self.generators.control.call(method, *arguments).get()


class VllmGenerator(Generator):
    def start(self, name: str, hub: covey.Hub) -> None:
        self.llm = LLM(
            name,
            load_format="dummy",
            weight_transfer_config={"backend": "covey"},
            enable_prefix_caching=False,  # the cache would outlive the weights that filled it
            enforce_eager=True,
            max_model_len=128,
            max_num_seqs=GROUP,
            kv_cache_memory_bytes=64 << 20,
        )

    @staticmethod
    def sender(model: Any, hub: covey.Hub, generators: Any) -> Callable[[int], None]:
        engine = WeightTransferTrainerFactory.trainer_init(
            CoveyTrainerInitInfo(rank=dist.get_rank()),
            client=MeshClient(generators),
            source=ModuleSource(model),
        )
        return lambda version: engine.send_weights()

    @endpoint
    def control(self, method: str, *arguments: Any) -> None:
        getattr(LLMWeightSyncClient(self.llm), method)(*arguments)

    def answers(self, prompt: list[int]) -> list[tuple[list[int], list[float]]]:
        sampling = SamplingParams(n=GROUP, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
        (result,) = self.llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        return [
            (
                list(each.token_ids),
                [step[t].logprob for t, step in zip(each.token_ids, each.logprobs, strict=True)],
            )
            for each in result.outputs
        ]
