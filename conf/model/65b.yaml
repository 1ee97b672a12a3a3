# @package _global_
# Llama 1 65B.
model: {layers: 80, hidden: 8192, ffn: 22016, heads: 64, kv_heads: 64, vocab: 32000}
data: {context: 32768, step_tokens: 4194304}
optim: {lr: 1.5e-4, warmup_steps: 2000}
train: {steps: 250000}
