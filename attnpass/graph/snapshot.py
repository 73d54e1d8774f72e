"""An operator that copies a tensor. Unlike `clone`, no compiler takes it out, fuses it or repeats it for backward."""

import torch

_library = torch.library.Library("attnpass", "FRAGMENT")
_library.define("snapshot(Tensor tensor) -> Tensor")
SNAPSHOT = torch.ops.attnpass.snapshot.default
_library.impl(SNAPSHOT, lambda x: x.clone(memory_format=torch.contiguous_format), "CompositeExplicitAutograd")
torch.library.register_fake(SNAPSHOT, lambda x: x.new_empty(x.shape), lib=_library)
torch.library.register_autograd(SNAPSHOT, lambda context, grad: grad, lib=_library)
