"""Train on documents packed into one row. The mask is plain PyTorch, and the packing changes at each step."""

import torch
import torch.nn.functional as F

import attnpass

TOKENS, HEADS, WIDTH = 512, 4, 128


def attend(x, weight, document):
    query, key, value = F.linear(x, weight).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    position = torch.arange(TOKENS)
    mask = (document[:, :, None] == document[:, None, :]) & (position[:, None] >= position)
    return F.scaled_dot_product_attention(query, key, value, mask[:, None])


def batch():
    """Tokens, and the number of the document that each belongs to."""
    return torch.randn(2, TOKENS, WIDTH), (torch.rand(2, TOKENS) < 0.02).cumsum(-1)


torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(3 * WIDTH, WIDTH) / WIDTH**0.5)
x, document = batch()
report = attnpass.explain(attend)(x, weight, document)
print(report)
assert "packed documents" in report.sites[0].mask

compiled, optimizer = torch.compile(attend, backend="attnpass"), torch.optim.SGD([weight], lr=2.0)
for step in range(3):
    x, document = batch()
    with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
        loss = compiled(x, weight, document).square().mean()
    optimizer.zero_grad()
    loss.backward()
    (eagers,) = torch.autograd.grad(attend(x, weight, document).square().mean(), weight)
    torch.testing.assert_close(weight.grad, eagers, atol=1e-6, rtol=1e-4)
    optimizer.step()
    print(f"step {step}: {int(document.amax(-1).sum()) + 2} documents, loss {loss:.4f}, gradient equal to eager's")
