plugin: []
seed_everything: 0
ckpt_path: null
save_every_steps: null
save_every_minutes: 10.0
keep_every_steps: null
allow_breach: []
model:
  net:
    class_path: GPT
    init_args:
      vocab_size: 257
      d_model: 4
      n_heads: 2
      n_layers: 1
      context_length: 64
      d_ff: 8
      block:
        class_path: TransformerDecoderBlock
        init_args:
          norm:
            class_path: LayerNorm
            init_args:
              gain: true
              bias: true
              eps: 1.0e-05
          attn:
            class_path: MultiHeadAttention
            init_args:
              bias: true
          mlp:
            class_path: MLP
            init_args:
              activation: gelu
              bias: true
          dropout: 0.0
      blocks: null
      positions:
        class_path: LearnedPositions
        init_args: {}
      norm:
        class_path: LayerNorm
        init_args:
          gain: true
          bias: true
          eps: 1.0e-05
      tie_head: true
      embedding_scale: 1.0
      logit_scale: 1.0
      logit_cap: null
      dropout: 0.0
      init: gpt2
      activation_checkpointing: false
  optimizer:
    class_path: adamw
    init_args: {}
  schedule:
    class_path: WarmupStableDecay
    init_args: {}
  objective:
    class_path: DPO
    init_args:
      beta: 0.1
  lr: 0.05
  muon_lr: 0.02
  embedding_lr: null
  weight_decay: 0.0
  base_width: null
  base_batch_tokens: null
  base_run_tokens: null
  betas:
  - 0.9
  - 0.95
  momentum: 0.95
  warmup_steps: 1
  decay_share: 0.6
  final_lr_share: 0.0
  skip_spikes: null
  compile: false
  bf16_stream: false
  lr_scales: null
  decay_scales: null
  frozen: null
  lora: null
  pretrained: /moved/run/base/17209685d29050a0
data:
  path: pairs.jsonl
  val_path: null
  val_share: 0.1
  field: null
  encoding: utf-8
  conversations: null
  chat_template: null
  chat_template_kwargs: null
  drop: null
  special_tokens: null
  vocab_size: null
  seq_len: null
  global_batch_size: 4
  micro_batch_size: null
  mask_documents: false
  tokenizer: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 6
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: run
  enable_autolog_hparams: true
  model_registry: null
