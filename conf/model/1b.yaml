# @package _global_
# TinyLlama 1.1B.
model: {layers: 22, hidden: 2048, ffn: 5632, heads: 32, kv_heads: 4, vocab: 32000}
data: {context: 32768, step_tokens: 1048576}
optim: {lr: 4.0e-4, warmup_steps: 200}
train: {steps: 10000}
