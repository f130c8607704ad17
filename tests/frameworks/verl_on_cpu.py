"""verl has no CPU platform. This is its CUDA one, with tensors left in host memory."""

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return "cpu"


set_platform(Cpu())
