"""What a Swin is: its spec, its rules and weights, its windows, and its layers in plain PyTorch."""
