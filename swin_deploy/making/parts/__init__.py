"""Parts: the pieces of a model that we write ourselves, such as a Swin block. Each kind is one file in `kinds/`."""
