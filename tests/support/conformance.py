"""What every kernel of every target must do on real diffusers models.

A subclass gives `kernel`, a fixture of (options, the kernel's name), and `device`.
"""

import copy

import pytest
import torch
from diffusers import AutoencoderKL, DDIMScheduler, PixArtAlphaPipeline
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from torch.utils._pytree import tree_map_only

import attnpass
from attnpass import config
from tests.harness import Compiled, assert_same, padding
from tests.zoo import CASES, main_output


class CoreConformance:
    """The part for kernels that take only some sites: they name a model that has such sites."""

    device, case, dtype = "cpu", "qwen_image_padded", torch.float32
    fullgraph = True
    compiler = "eager"  # a real device takes its default, which is None
    other_kernels = frozenset()  # those that take the model's remaining sites

    @pytest.fixture(autouse=True)
    def _inference(self, monkeypatch):
        monkeypatch.setattr(config, "_defaults", {})
        with torch.no_grad():
            yield

    def moved(self, inputs, dtype=torch.float32):
        return tree_map_only(
            torch.Tensor, lambda x: x.to(self.device, dtype if x.is_floating_point() else None), inputs
        )

    def twin(self, model):
        return copy.deepcopy(model).to(self.device)

    def run(self, function, inputs, dtype=torch.float32):
        return main_output(function(**self.moved(inputs, dtype))).cpu()

    def test_use_and_set_defaults_give_the_same_bits(self, kernel):
        model, inputs = CASES[self.case]()
        options, name = kernel
        scoped, lasting = (
            Compiled(self.twin(model).to(self.dtype), compiler=self.compiler, fullgraph=self.fullgraph)
            for _ in range(2)
        )
        with attnpass.use(**options):
            first = self.run(scoped, inputs, self.dtype)
        attnpass.set_defaults(**options)
        assert torch.equal(self.run(lasting, inputs, self.dtype), first)
        assert {site.kernel for site in scoped.sites + lasting.sites} == {name, *self.other_kernels}
        assert_same(first, main_output(model(**inputs)).to(self.dtype))

    @pytest.mark.parametrize("autocast", [False, True])
    def test_bfloat16(self, kernel, autocast):
        model, inputs = CASES[self.case]()
        want, dtype = main_output(model(**inputs)), torch.float32 if autocast else torch.bfloat16
        compiled = Compiled(self.twin(model.to(dtype)), compiler=self.compiler, fullgraph=self.fullgraph, **kernel[0])
        with torch.autocast("cpu", torch.bfloat16, autocast), torch.autocast(self.device, torch.bfloat16, autocast):
            ours = self.run(compiled, inputs, dtype)
            eagers = main_output(model(**CoreConformance().moved(inputs, dtype)))
        assert (ours - want).norm() <= 2 * (eagers - want).norm()
        assert {site.kernel for site in compiled.sites} == {kernel[1], *self.other_kernels}

    def test_repeated_blocks_do_not_recompile_for_new_mask_values(self, kernel):
        model, inputs = CASES[self.case]()
        regional, options = self.twin(model).to(self.dtype), {"compiler": self.compiler, "strict": True, **kernel[0]}
        regional.compile_repeated_blocks(backend="attnpass", fullgraph=True, options=options)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for lengths in ((7, 1), (3, 11), (12, 12)):
                for name in [name for name in inputs if name.endswith("states_mask")]:
                    inputs[name] = padding(*lengths, total=inputs[name].size(1))
                assert_same(self.run(regional, inputs, self.dtype), main_output(model(**inputs)).to(self.dtype))


class Conformance(CoreConformance):
    def test_fused_projections_and_other_processors(self, kernel):
        model, inputs = CASES["pixart"]()
        want, twin = main_output(model(**inputs)), self.twin(model)
        compiled = Compiled(twin, compiler=self.compiler, **kernel[0])
        processors = (lambda kind=kind: twin.set_attn_processor(kind()) for kind in (AttnProcessor, AttnProcessor2_0))
        for change in (twin.fuse_qkv_projections, twin.unfuse_qkv_projections, *processors):
            change()
            assert_same(self.run(compiled, inputs), want)
        assert {site.spelling for site in compiled.sites} == {"sdpa", "manual"}

    def test_a_whole_pipeline_gives_eagers_image(self, kernel):
        model, inputs = CASES["pixart"]()
        vae = AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()
        pipeline = PixArtAlphaPipeline(None, None, vae, model, DDIMScheduler(clip_sample=False, steps_offset=1))
        pipeline.set_progress_bar_config(disable=True)
        text, mask = inputs["encoder_hidden_states"], inputs["encoder_attention_mask"]
        prompts = {"prompt_embeds": text[:1], "prompt_attention_mask": mask[:1], "negative_prompt": None}
        prompts |= {"negative_prompt_embeds": text[1:], "negative_prompt_attention_mask": mask[1:]}

        def image():
            settings = {"num_inference_steps": 3, "output_type": "pt", "use_resolution_binning": False}
            return pipeline(**prompts, **settings, generator=torch.Generator().manual_seed(0)).images

        want, compiled = image(), Compiled(self.twin(model), compiler=self.compiler, **kernel[0])
        model.forward = lambda x, **more: (self.run(compiled, {"hidden_states": x, **more}),)
        with attnpass.reuse_plans():
            torch.testing.assert_close(image(), want, atol=1e-4, rtol=0)
        assert len(compiled.sites) == 4
