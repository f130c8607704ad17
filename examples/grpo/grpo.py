"""GRPO teaches a language model to answer sums with the number alone.

FSDP2 trainers learn from a replay buffer that generators fill, and sync their weights to them after
each step. Halfway through, a generator is killed, and its replacement gets the next version.
"""

import argparse
import os
import random
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

import covey
import torch
import torch.distributed as dist
from covey.actor import Actor, current_rank, endpoint, job_hosts
from covey.spmd import setup_torch_elastic_env
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

GROUP, PROMPTS, NEW_TOKENS = 8, 2, 4  # answers to each prompt; prompts for each generator and step
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


class Episode(NamedTuple):
    version: int  # of the weights that wrote it
    prompt: list[int]
    answer: list[int]
    log_probs: list[float]
    advantage: float


class Buffer(Actor):
    def __init__(self) -> None:
        self.episodes: list[Episode] = []

    @endpoint
    def add(self, episodes: list[Episode]) -> None:
        self.episodes += episodes

    @endpoint
    def sample(self, version: int, count: int) -> list[Episode]:
        self.episodes = [each for each in self.episodes if each.version >= version - 1]
        return random.choices(self.episodes, k=count)


class Generator(Actor):
    def __init__(self, name: str, hub: covey.Hub, buffer: Buffer) -> None:
        self.tokenizer, self.buffer = AutoTokenizer.from_pretrained(name), buffer
        self.start(name, hub)

    def start(self, name: str, hub: covey.Hub) -> None:
        """On random weights, since the real ones come from the trainers."""
        dtype = "bfloat16" if DEVICE == "cuda" else "float32"  # many CPUs only emulate bf16
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype)
        self.model = model.to(DEVICE).eval().requires_grad_(False)
        self.subscriber = hub.subscriber(self.model)

    @staticmethod
    def sender(model: Any, hub: covey.Hub, generators: Any) -> Callable[[int], None]:
        """Runs on each trainer rank, and gives the function that syncs a version."""
        publisher = hub.publisher(model)

        def send(version: int) -> None:
            if dist.get_rank() == 0:
                generators.update.broadcast(version)
            publisher.publish(version, subscribers=generators.size())

        return send

    @endpoint
    def update(self, version: int) -> None:
        self.subscriber.update(version)

    def answers(self, prompt: list[int]) -> list[tuple[list[int], list[float]]]:
        cache, new, drawn = None, torch.tensor([prompt] * GROUP, device=DEVICE), []
        for _ in range(NEW_TOKENS):
            output = self.model(new, past_key_values=cache, use_cache=True, logits_to_keep=1)
            policy = torch.distributions.Categorical(logits=output.logits.float())
            cache, new = output.past_key_values, policy.sample()
            drawn.append((new, policy.log_prob(new)))
        tokens, log_probs = (torch.cat(each, 1).tolist() for each in zip(*drawn, strict=True))
        return list(zip(tokens, log_probs, strict=True))

    @endpoint
    def play(self, version: int, crash: bool) -> float:
        """Puts a group of answers to each of some prompts in the buffer. Gives the mean reward."""
        if crash and current_rank().rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        total = 0.0
        for _ in range(PROMPTS):
            a, b = random.randrange(5), random.randrange(5)
            chat = [{"role": "user", "content": f"What is {a} plus {b}?"}]
            prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
            group = self.answers(prompt)
            texts = [self.tokenizer.decode(answer).strip() for answer, _ in group]
            rewards = torch.tensor([(t[:1].isdigit() + (t[:1] == str(a + b))) / 2 for t in texts])
            advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()
            scored = zip(group, advantages, strict=True)
            episodes = [Episode(version, prompt, a, odds, gain) for (a, odds), gain in scored]
            self.buffer.add.call_one(episodes).get()
            total += float(rewards.mean())
        return total / PROMPTS


class Trainer(Actor):
    def __init__(self, name: str, rate: float, buffer: Buffer, sender: Any, *peers: Any) -> None:
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        mesh = dist.init_device_mesh(DEVICE, (dist.get_world_size(),))
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)
        self.buffer, self.send = buffer, sender(self.model, *peers)

    @endpoint
    def sync(self, version: int) -> None:
        self.send(version)

    @endpoint
    def step(self, version: int) -> None:
        batch = self.buffer.sample.call_one(version, GROUP * PROMPTS).get()
        _, prompts, answers, old, advantage = (
            torch.tensor(column, device=DEVICE) for column in zip(*batch, strict=True)
        )
        tokens = torch.cat([prompts, answers[:, :-1]], 1)
        logits = self.model(tokens, logits_to_keep=NEW_TOKENS).logits
        ratio = (torch.distributions.Categorical(logits=logits).log_prob(answers) - old).exp()
        gains = torch.stack([ratio, ratio.clamp(0.8, 1.2)]) * advantage[:, None]
        (-gains.amin(0).mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--trainers", type=int, default=2, help="on each host")
    parser.add_argument("--vllm", action="store_true", help="generate with vLLM")
    options = parser.parse_args()
    kind = Generator
    if options.vllm:
        from vllm_generator import VllmGenerator as kind

    hosts, hub = job_hosts(), covey.Hub()
    buffer = hosts.slice(hosts=0).spawn_procs().spawn("buffer", Buffer)
    procs = hosts.spawn_procs({"gpus": 2 + options.trainers}, gpus=int(DEVICE == "cuda"))
    generator_procs = procs.slice(gpus=slice(0, 2)).with_options(restarts=3)
    generators = generator_procs.spawn("generators", kind, options.model, hub, buffer)
    trainer_procs = procs.slice(gpus=slice(2, None))
    setup_torch_elastic_env(trainer_procs)
    arguments = options.model, options.rate, buffer, kind.sender, hub, generators
    trainers = trainer_procs.spawn("trainers", Trainer, *arguments)

    for version in range(1, options.steps + 1):
        trainers.sync.call(version).get()
        played = generators.play.try_call(version, version == options.steps // 2).get()
        rewards = [each for each in played.values() if not isinstance(each, Exception)]
        mean = sum(rewards) / len(rewards)
        print(f"step {version}: reward {mean:.2f} from {len(rewards)} generators", flush=True)
        trainers.step.call(version).get()


if __name__ == "__main__":
    main()
