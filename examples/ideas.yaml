# Seven ideas in one model: zoo fit --config tiny_gpt.yaml --config examples/ideas.yaml
plugin: ideas.py
model:
  net:
    class_path: HyperGPT
    n_layers: 3
    positions: ALiBiPositions
    blocks:
      - {attn: ValueResidualAttention, mlp: SparseMLP}
      - {attn: MinGRU, mlp: SparseMLP}
  objective: MultiTokenPrediction
  optimizer: Lion
  lr: 0.001
