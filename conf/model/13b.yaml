# @package _global_
# Llama 2 13B.
model: {layers: 40, hidden: 5120, ffn: 13824, heads: 40, kv_heads: 40, vocab: 32000}
data: {context: 32768, step_tokens: 4194304}
optim: {lr: 3.0e-4, warmup_steps: 2000}
train: {steps: 250000}
