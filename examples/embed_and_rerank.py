"""Embed and rerank sentences with pretrained models, which are downloaded. Padded tokens are never computed."""

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import attnpass

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "Why is the sky blue?"
PASSAGES = [
    "Bread rises because yeast gives off gas.",
    "Air scatters short waves of sunlight far more than long ones, so blue light reaches the eye from every side.",
    "Blue whales eat krill.",
    "The night sky is dark.",
]
encoder = AutoModel.from_pretrained(EMBEDDER).eval()


def embed(tokens):
    """The pooling is inside the compiled function, so attnpass can see that nothing reads the padding."""
    hidden, mask = encoder(**tokens).last_hidden_state, tokens["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))


with torch.no_grad():
    tokens = dict(AutoTokenizer.from_pretrained(EMBEDDER)([QUESTION, *PASSAGES], padding=True, return_tensors="pt"))
    vectors = torch.compile(embed, backend="attnpass")(tokens)
    torch.testing.assert_close(vectors, embed(tokens))
    nearest = [PASSAGES[i] for i in (vectors[1:] @ vectors[0]).topk(3).indices]

    reranker = AutoModelForSequenceClassification.from_pretrained(RERANKER).eval()
    pairs = AutoTokenizer.from_pretrained(RERANKER)([QUESTION] * 3, nearest, padding=True, return_tensors="pt")
    print(attnpass.explain(reranker)(**pairs))
    reranker.compile(backend="attnpass")
    for score, passage in sorted(zip(reranker(**pairs).logits[:, 0].tolist(), nearest, strict=True), reverse=True):
        print(f"{score:6.1f}  {passage}")
