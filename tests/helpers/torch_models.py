"""Builds small PyTorch modules, and compares Timelane with them."""

import numpy as np
import torch
from torch.utils import _pytree as pytree


def module_of(forward, buffers=None, **parts):
    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(net, name, part)
    for name, buffer in (buffers or {}).items():
        net.register_buffer(name, buffer)
    return net.eval()


def assert_like_torch(module, net, *arguments, tolerance=2e-5):
    results = module(*arguments, named=True).values()
    for got, expected in zip(results, pytree.tree_leaves(net(*arguments)), strict=True):
        np.testing.assert_allclose(got, expected.detach().numpy(), 0, tolerance, strict=True)
