# @package _global_
# Llama 2 7B.
model: {layers: 32, hidden: 4096, ffn: 11008, heads: 32, kv_heads: 32, vocab: 32000}
data: {context: 32768, step_tokens: 4194304}
optim: {lr: 3.0e-4, warmup_steps: 2000}
train: {steps: 250000}
