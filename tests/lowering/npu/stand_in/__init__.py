"""What stands in for an NPU: a device in host memory, and strict models of the vendor's operators."""
