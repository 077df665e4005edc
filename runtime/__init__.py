"""Devices, the VM, state, calls and modules, assembled from the other layers."""
