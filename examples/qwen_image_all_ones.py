"""Qwen-Image passes a mask even when its prompt has no padding. Only the mask's values say that it is all ones.

attnpass looks at them on each call, so a padded prompt is still right, and does not recompile.
"""

import torch
from diffusers import QwenImageTransformer2DModel

import attnpass

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = QwenImageTransformer2DModel(
    num_layers=1, num_attention_heads=2, attention_head_dim=32, joint_attention_dim=32, axes_dims_rope=(8, 12, 12)
).eval()
inputs = {
    "hidden_states": torch.randn(1, 16 * 16, 64),
    "encoder_hidden_states": torch.randn(1, 32, 32),
    "encoder_hidden_states_mask": torch.ones(1, 32, dtype=torch.bool),
    "timestep": torch.tensor([0.5]),
    "img_shapes": [[(1, 16, 16)]],
}

report = attnpass.explain(model)(**inputs)
print(report)
assert "drop_full_mask" in report.sites[0].rewrites

# The eager compiler keeps this example quick. Leave the option out to get Inductor for the rest of the model.
compiled = torch.compile(model, backend="attnpass", options={"compiler": "eager"})
torch.testing.assert_close(compiled(**inputs).sample, model(**inputs).sample, atol=1e-4, rtol=0)

inputs["encoder_hidden_states_mask"][:, 20:] = False
with torch.compiler.set_stance("fail_on_recompile"):
    torch.testing.assert_close(compiled(**inputs).sample, model(**inputs).sample, atol=1e-4, rtol=0)
print("The full and the padded prompt both give eager's answer, from one compilation.")
