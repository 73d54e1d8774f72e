"""What attnpass did and why, for people and for files."""
