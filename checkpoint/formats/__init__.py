"""How tensors are stored: distributed checkpoints, torch's archives and safetensors."""
