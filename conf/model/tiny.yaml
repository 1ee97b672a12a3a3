# @package _global_
# Sized for two CPU cores, on bytes.
model: {layers: 4, hidden: 128, ffn: 352, heads: 4, kv_heads: null, vocab: 256}
data: {context: 2048, step_tokens: 8192}
optim: {lr: 3.0e-3, warmup_steps: 5}
train: {steps: 40}
