"""skip_unread_tokens and skip_padded_tokens."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._inductor.utils import run_and_get_code

import attnpass
from attnpass import compat
from attnpass.graph.nodes import example, name_of
from attnpass.passes import tokens
from attnpass.passes.tokens import ops
from tests.fuzz import token_models
from tests.harness import Compiled, assert_same, check, padding, with_gradients
from tests.support.extensions import _unregistered  # noqa: F401

OPT_IN = ["default", "skip_padded_tokens"]
SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 40}
CONFIGS = {
    "bert": SMALL,
    "roberta": SMALL,
    "mpnet": SMALL,
    "distilbert": {"n_layers": 2, "dim": 32, "n_heads": 4, "hidden_dim": 40},
    "gpt2": {"n_layer": 2, "n_embd": 32, "n_head": 4, "pad_token_id": 0},
    "llama": SMALL | {"num_key_value_heads": 2, "pad_token_id": 0},
    "t5": {"num_layers": 2, "d_model": 32, "d_kv": 8, "num_heads": 4, "d_ff": 40},
}
MODELS = [(name, x) for name in CONFIGS for x in ("sdpa", "eager") if (name, x) != ("mpnet", "sdpa")]
RIGHT = padding(11, 4, 7, total=11)
PADDINGS = [RIGHT, RIGHT.flip(1), padding(11, 0, 1, total=11), (torch.arange(33) % 3 > 0).view(3, 11), RIGHT | True]


def built(name, attention="sdpa", kind=transformers.AutoModel, **fields):
    config = transformers.AutoConfig.for_model(name, vocab_size=100, **CONFIGS[name], **fields)
    kind = transformers.AutoModelForTextEncoding if name == "t5" else kind
    return kind.from_config(config, attn_implementation=attention).eval()


def texts(real):
    return torch.randint(5, 90, real.shape) * real, real.long()


def packed_layers(compiled):
    """For each linear layer in turn, whether it runs on packed rows."""
    layers = (x for x in compiled.nodes() if name_of(x) in ("linear", "addmm"))
    return [compat.depends_on_data(example(x)) for x in layers]


def layer(x, w, real, fill=-torch.inf):
    q, k, v = F.linear(x, w).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    mask = torch.where(real, 0, fill)[:, None, None] if real.dim() == 2 else real
    return x + F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), w[:16])


def inputs(real=RIGHT, **options):
    return torch.randn(*RIGHT.shape, 16, **options), (torch.randn(48, 16) / 4).requires_grad_(bool(options)), real


def classifier(x, w, real):
    return layer(layer(x, w, real), w, real)[:, 0]


@pytest.mark.parametrize(("name", "attention"), MODELS)
@torch.no_grad()
def test_pooled_models_are_packed_whatever_the_padding(name, attention):
    model = built(name, attention, use_cache=False)

    def embed(ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask)[0]
        weights = mask.unsqueeze(-1).expand(hidden.size()).float()
        return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9), hidden[:, 0]

    compiled = Compiled(embed, compiler="eager")
    for given in map(texts, PADDINGS):
        assert_same(compiled(*given), embed(*given))
    assert len(compiled.graphs) == 1
    assert all(packed_layers(compiled)[:8])
    assert all("skip_unread_tokens" in site.rewrites for site in compiled.sites)


@pytest.mark.parametrize(
    ("name", "attention"), [("bert", "eager"), pytest.param("llama", "sdpa", marks=pytest.mark.slow)]
)
def test_a_classifier_is_trained_on_live_tokens_with_dynamic_shapes(name, attention):
    model = built(name, attention, transformers.AutoModelForSequenceClassification, use_cache=False)
    model.config.problem_type = "single_label_classification"  # or the first call sets it, which recompiles
    compiled = Compiled(model, dynamic=True)
    for real in (RIGHT, padding(2, 9, 5, 1, 3, total=9).flip(1)):
        ids, mask = texts(real)
        losses = [f(input_ids=ids, attention_mask=mask, labels=ids[:, 0] % 2).loss for f in (compiled, model)]
        assert_same(*((x, torch.autograd.grad(x, list(model.parameters()))) for x in losses))
    assert len(compiled.graphs) == 1
    assert all(packed_layers(compiled)[:12])


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_torchs_encoder(batch_first, training):
    block = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=batch_first)
    model = torch.nn.TransformerEncoder(block, 2, enable_nested_tensor=False).train(training)

    def first_token(x, real):
        return model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=~real).select(int(batch_first), 0)

    with torch.set_grad_enabled(training):
        compiled = check(first_token, torch.randn(3, 11, 16, requires_grad=training), RIGHT, expect="cpu_flash")
    assert packed_layers(compiled) == [True] * 8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_large_model_trains_on_a_gpu():
    config = transformers.BertConfig(num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.BertForSequenceClassification(config).cuda()
    ids, real = (x.cuda() for x in texts(padding(*range(16, 528, 16), total=512)))
    compiled = Compiled(model, compiler="inductor")
    with mock.patch.object(tokens, "MIN_PRODUCTS_TO_SYNC", 0):
        got, want = (torch.autograd.grad(f(ids, real).logits.sum(), model.parameters()) for f in (compiled, model))
    assert compiled.count(ops.list_rows)
    torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)


def test_through_inductor_with_gradients():
    compiled = check(classifier, *inputs(requires_grad=True), expect="cpu_flash", compiler="inductor")
    (listing, *_) = (example(node) for node in compiled.nodes() if node.target is ops.list_rows)
    # Without a hint, Inductor would fuse no loop over the rows.
    assert listing[0].size(0).node.expr in listing[0].fake_mode.shape_env.var_to_hint_override
    for real in PADDINGS:
        given = inputs(real, requires_grad=True)
        assert_same(with_gradients(compiled, *given), with_gradients(classifier, *given))
    assert (len(compiled.graphs), packed_layers(compiled)) == (1, [True] * 4)


def test_inductor_gives_all_layers_one_buffer_for_their_widest_tensor():
    def encoder(x, w, real, wide):
        for _ in range(3):
            x = F.layer_norm(layer(x, w, real), [16])
            x = x + F.linear(F.linear(x, wide).relu(), wide.T)
        return x * real[..., None]

    given = *inputs(), torch.randn(112, 16) / 8
    got, [code] = run_and_get_code(Compiled(encoder, compiler="inductor"), *given)
    assert_same(got, encoder(*given))
    assert len(re.findall(r"empty_strided_cpu\(\(u\d+, 112\)", code)) == 1


def test_the_last_layer_computes_only_the_rows_that_are_read():
    counts, linear = [], F.linear
    compiled = Compiled(classifier, compiler="eager")
    compiled(*inputs())
    for node in compiled.nodes():
        if node.target is linear:
            node.target = lambda x, w: counts.append(x.shape[:2].numel()) or linear(x, w)
    torch.fx.Interpreter(compiled.graphs[0]).run(*_in_graph_order(compiled, inputs()))
    assert counts == [22, 22, 22, 3]


def _in_graph_order(compiled, given):
    named = dict(zip(["x", "w", "real"], given, strict=True))
    return [named[node.name[2:-1]] for node in compiled.graphs[0].graph.find_nodes(op="placeholder")]


def test_a_fill_that_a_score_beats_keeps_padded_keys():
    def model(x, w, real):
        return layer(layer(x, w, real, -10000.0), w, real, -10000.0)[:, 0]

    x, w, real = inputs()
    x[1, 9] *= 1e5
    compiled = Compiled(model)
    torch.testing.assert_close(compiled(x, w, real), model(x, w, real), rtol=1e-3, atol=1e-3)
    assert packed_layers(compiled) == [False, False, False, True]
    assert "could make up for a fill of -10000" in str(compiled.report.notes)


@pytest.mark.parametrize("form", ["floats by key", "booleans by query and key"])
def test_a_mask_that_arrives_ready_made(form):
    def ready(real):
        keep = real[:, None, None]
        return torch.where(keep, 0, torch.finfo().min) if "floats" in form else keep & torch.ones(11, 11).tril().bool()

    compiled = Compiled(classifier)
    for given in (inputs(ready(real)) for real in PADDINGS):
        assert_same(compiled(*given), classifier(*given))
    assert all(packed_layers(compiled))


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("conv1d", lambda x: F.conv1d(x.mT, torch.ones(16, 16, 3) / 9, padding=1).mT),
        ("roll", lambda x: x.roll(1, 1)),
        ("mean", lambda x: x - x.mean(1, keepdim=True)),
        ("batch_norm", lambda x: F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x)),
        ("cumsum", lambda x: x * ((x[..., :1] > 0).float().cumsum(1) < 3)),  # an expert's capacity
    ],
)
def test_an_op_that_mixes_tokens_ends_the_packed_region(name, mix):
    def model(x, w, real):
        return layer(mix(layer(x, w, real)), w, real)[:, 0]

    compiled = check(model, *inputs(), expect="cpu_flash")
    assert packed_layers(compiled) == [False, False, True, True]
    assert f"up to `{name}`" in str(compiled.report.notes)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@torch.no_grad()
def test_the_prefill_of_a_left_padded_decoder(name, attention):
    model, real = built(name, attention, transformers.AutoModelForCausalLM), RIGHT.flip(1)
    compiled, (ids, mask) = Compiled(model, passes=OPT_IN, compiler="eager"), texts(real)
    got, want = (f(input_ids=ids, attention_mask=mask, use_cache=True) for f in (compiled, model))
    assert_same(got.logits, want.logits * real[..., None])
    for ours, eagers in zip(got.past_key_values.layers, want.past_key_values.layers, strict=True):
        assert_same((ours.keys, ours.values), [x * real[:, None, :, None] for x in (eagers.keys, eagers.values)])
    assert all(packed_layers(compiled))


def test_a_language_model_is_trained_on_real_tokens():
    model, (ids, mask) = built("llama", kind=transformers.AutoModelForCausalLM, use_cache=False), texts(RIGHT)
    compiled = Compiled(model, passes=OPT_IN)
    losses = [f(input_ids=ids, attention_mask=mask, labels=ids.where(RIGHT, -100)).loss for f in (compiled, model)]
    assert_same(*((x, torch.autograd.grad(x, list(model.parameters()))) for x in losses))
    assert all(packed_layers(compiled))


def test_cross_attention_of_equal_lengths_keeps_every_query():
    def model(x, w, real):
        q, k = (F.linear(y, w)[:, None] for y in (x, x.flip(1)))
        return F.scaled_dot_product_attention(q, k, k, real[:, None, None])

    assert packed_layers(check(model, *inputs(), expect="cpu_flash", passes=OPT_IN)) == [False, True]


def test_the_report_offers_the_opt_in_pass_for_a_returned_tensor():
    (site,) = attnpass.explain(layer)(*inputs()).sites
    assert "skip_padded_tokens" in site.advice and "saves 33% of" in site.advice
    assert "skip_unread_tokens" not in site.rewrites
    assert not attnpass.explain(layer)(*inputs(RIGHT | True)).sites[0].advice


def test_an_accelerator_packs_only_large_graphs_that_are_not_captured(monkeypatch):
    def preview(**options):
        return attnpass.explain(classifier, target="cuda", **options)(*inputs())

    assert "too small" in str(preview().notes)
    monkeypatch.setattr(tokens, "MIN_PRODUCTS_TO_SYNC", 1000)
    assert "skip_unread_tokens" in preview().sites[0].rewrites
    assert "captured" in str(preview(compiler="inductor", **{"triton.cudagraphs": True}).notes)


def test_nothing_is_packed_where_a_users_pass_may_show_hidden_keys():
    attnpass.register_pass(lambda attention: attention.drop_mask(), name="unmask")
    compiled, (x, w, real) = Compiled(classifier, passes=["default", "unmask"]), inputs()
    assert_same(compiled(x, w, real), classifier(x, w, real | True))
    assert not compiled.count(ops.list_rows)


def test_random_models():
    assert sum(map(token_models.run_seed, range(30))) >= 15


ENTRIES = torch.arange(3)


def written_copy(h, x, w):
    copy = h.clone()
    copy += 1
    return (copy * h + h.transpose(0, 1).contiguous().relu_().transpose(0, 1))[:, 0]


def written_view(h, x, w):
    h = h * 2
    h.view(3, 11, 2, 8).transpose(1, 2)[:, 0].mul_(3)
    h.view(33, 16).add_(1)
    return h[:, 0]


def frozen_copy(h, x, w):
    with torch.no_grad():
        copy = h.clone()
    return (copy * h)[:, 0]


def frozen_choice(h, x, w):
    scores = x[..., 0]
    with torch.no_grad():
        best, position = scores.max(1)
    return h[ENTRIES, position] * best[:, None]


def chosen_by_another_tower(h, x, w):
    return h[ENTRIES, F.linear(x, w[:16]).tanh()[:, 0, :3].argmax(-1)]


def by_keyword(h, x, w):
    logits = torch.reshape(shape=(3, 11, 16), input=h.tanh())[:, :-1].contiguous().view(size=(-1, 16))
    return F.cross_entropy(logits, torch.where(RIGHT, 1, -100)[:, 1:].flatten())


def past_the_view(h, x, w):
    return h[:, 0].as_strided((3, 11, 16), (176, 16, 1))


@pytest.mark.parametrize(
    "head", [written_copy, written_view, frozen_copy, frozen_choice, chosen_by_another_tower, by_keyword, past_the_view]
)
def test_copies_views_and_grad_modes_keep_their_meaning(head):
    check(lambda x, w, real: head(layer(x, w, real), x, w), *inputs(requires_grad=True), expect="cpu_flash")
