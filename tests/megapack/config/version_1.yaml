version: 1
model:
  layers: 40
  hidden: 5120
  ffn: 13824
  heads: 40
  kv_heads: 40
  vocab: 32000
  tied: false
  rope_theta: 10000.0
  rope_scaling: null
  norm_eps: 1.0e-05
  init_std: 0.02
  from_pretrained: null
data:
  path: null
  weights: null
  validation: null
  tokenizer: null
  fields: null
  cache_dir: null
  context: 32768
  step_tokens: 4194304
  shuffle: true
pack:
  tokens: auto
  max_in_flight: null
  balance: tokens
  asymmetric: auto
schedule: auto
parallel:
  tp: 4
  cp: null
  pp: null
  dp: null
  virtual_stages: null
  merge: true
memory:
  recompute: auto
  offload: lifetime
  offload_ratio: auto
  device_gib: null
  host_gib: null
optim:
  lr: 0.0003
  min_lr: null
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
  warmup_steps: 2000
  decay: cosine
  impl: auto
train:
  steps: 250000
  seed: 0
  dtype: auto
  device: auto
  deterministic: false
  dry_run: false
  fuse: auto
  timeout_seconds: 600.0
  max_skipped_steps: 5
  trace_step: null
run:
  dir: null
checkpoint:
  every: 1000
  keep: 3
validation:
  every: 100
wandb:
  project: megapack
  entity: null
  name: null
  mode: null
cluster:
  name: h100
  gpus: null
  gpus_per_node: 8
  device_gib: 74.0
  host_gib: 100.0
  peak_tflops: 989.0
  matmul_tflops: 595.0
  attention_tflops: 340.0
  attention_backward_tflops: 310.0
  attention_tile: 128
  attention_fill: 16896
  memory_gb_s: 2400.0
  node_gb_s: 300.0
  network_gb_s: 40.0
  host_gb_s: 35.0
  overlap_cost: 0.1
  latency_us: 15.0
  launch_us: 350.0
  pass_us: 40.0
  slice_us: 60.0
  flops_only: false
plan:
  lengths: null
  out: plan.json
tune:
  top: 10
profile:
  out: profile.yaml
prepare:
  input: null
  out: null
export:
  out: null
  dtype: auto
  shard_gib: 4.0
