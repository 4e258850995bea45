"""What a job does with its `nn.Module` outside compiled code: place it, fill it, and generate with it."""
