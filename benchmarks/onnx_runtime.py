"""ONNX Runtime's fused attention as a rival."""

import onnxruntime
import torch
from onnx import TensorProto, helper


def multi_head_attention(heads, *qkv):
    """A call that attends over these [batch, token, head * feature] tensors, on as many threads as torch has."""
    names = ["query", "key", "value"]
    *inputs, output = (helper.make_tensor_value_info(x, TensorProto.FLOAT, qkv[0].shape) for x in [*names, "out"])
    node = helper.make_node("MultiHeadAttention", names, ["out"], domain="com.microsoft", num_heads=heads)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "attention", inputs, [output]), opset_imports=opsets, ir_version=8
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next rival
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {name: x.numpy() for name, x in zip(names, qkv, strict=True)}
    return lambda: torch.from_numpy(runtime.run(None, feed)[0])
