"""The doors to the pipeline other than `torch.compile`."""
