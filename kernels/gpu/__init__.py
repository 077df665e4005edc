"""The backend of the "gpu" device, on WebGPU."""
