"""The signatures of the four operators. .ci/npu-schemas checks that they are torch_npu's."""

_HEADS = "int head_num, str input_layout"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = ", ".join(f"Tensor? {name}=None" for name in ("softmax_max", "softmax_sum", "softmax_in", "attention_in"))
_WINDOW = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_LISTS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_TENSORS = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODE = 'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None'
_QKV = "Tensor query, Tensor key, Tensor value"
_FORWARD = f"{_QKV}, {_HEADS}, {_MASKS}, float scale=1., {_WINDOW}"
_BACKWARD = f"{_QKV}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED}, float scale_value=1., {_WINDOW}"
_FOUR = "Tensor, Tensor, Tensor, Tensor"

SCHEMAS = {
    "npu_fusion_attention": (
        f"({_FORWARD}, {_LISTS}, {_MODE}, Tensor? dropout_mask=None, int seed=0, int offset=0)"
        f" -> ({_FOUR}, int, int, int)"
    ),
    "npu_fusion_attention_v3": f"({_FORWARD}, {_TENSORS}, {_MODE}) -> ({_FOUR}, Tensor, Tensor)",
    "npu_fusion_attention_grad": (
        f"({_BACKWARD}, int seed=0, int offset=0, int numels=0, {_LISTS}, {_MODE}) -> ({_FOUR}, Tensor)"
    ),
    "npu_fusion_attention_grad_v3": (
        f"({_BACKWARD}, Tensor? seed=None, Tensor? offset=None, {_TENSORS}, {_MODE}) -> ({_FOUR}, Tensor)"
    ),
}

# Only the arguments that tests pass. The real operators have more, all optional.
_INFERENCE = (
    f"{_QKV}, *, Tensor? atten_mask=None, Tensor? pse_shift=None, Tensor? quant_scale2=None, int num_heads=1, "
    'int pre_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0'
)
INFERENCE_SCHEMAS = {
    "npu_prompt_flash_attention": f"({_INFERENCE}, float scale_value=1., int next_tokens=0) -> Tensor",
    "npu_fused_infer_attention_score": (
        f"({_INFERENCE}, float scale=1., int next_tokens=2147483647) -> (Tensor, Tensor)"
    ),
}
