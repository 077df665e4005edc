"""The VM, modules, and devices assembled from the other layers."""
