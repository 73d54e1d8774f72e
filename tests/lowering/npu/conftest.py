import os

# The stand-in device cannot be undone, so test_on_device.py runs this folder in a process of its own.
collect_ignore = [] if os.environ.get("ATTNPASS_TEST_NPU") else ["on_device"]
