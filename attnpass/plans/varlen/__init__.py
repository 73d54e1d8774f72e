"""What the kernels for sequences of varying length share: from a mask to its outline, and on to sequences."""
