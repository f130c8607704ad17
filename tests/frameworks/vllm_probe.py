"""An extension of vLLM's workers, for test_vllm.py."""

import copy
import json

import torch
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model


class Probe:
    def compare(self, folder):
        """Loads a second model from `folder`, as a new server would, and compares their bits."""
        config = copy.copy(self.vllm_config)
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {}
        config.model_config = copy.copy(config.model_config)
        config.model_config.model = folder
        config.load_config = LoadConfig(load_format="safetensors")
        with set_current_vllm_config(config):
            expected = dict(get_model(vllm_config=config).named_parameters())
        served = dict(self.get_model().named_parameters())
        assert served.keys() == expected.keys()
        different = [
            name
            for name, parameter in served.items()
            if not torch.equal(parameter.view(torch.int16), expected[name].view(torch.int16))
        ]
        return json.dumps([len(served), different])
