"""Weights as fairseq named them before 0.9."""

import torch


def in_old_layout(tensors):
    old = {}
    for name, tensor in tensors.items():
        if ".q_proj." in name:
            stacked = [tensors[name.replace(".q_", f".{part}_")] for part in "qkv"]
            old[name.replace("q_proj.", "in_proj_")] = torch.cat(stacked)
        elif name == "decoder.output_projection.weight":
            old["decoder.embed_out"] = tensor
        elif name.startswith("encoder.layers."):
            name = name.replace("self_attn_layer_norm", "layer_norms.0")
            old[name.replace("final_layer_norm", "layer_norms.1")] = tensor
        else:
            old[name] = tensor
    return {n: t for n, t in old.items() if ".k_proj." not in n and ".v_proj." not in n}
