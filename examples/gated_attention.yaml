# Stack this on a preset: zoo fit --config tiny_gpt.yaml --config examples/gated_attention.yaml
plugin: gated_attention.py
model.net.block.attn: {class_path: GatedAttention, gate_offset: 1.0}
