"""The native CPU kernel."""

from attnpass.lowering.cpu.flash import CPU_FLASH

__all__ = ["CPU_FLASH"]
