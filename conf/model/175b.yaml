# @package _global_
# The Llama of GPT-3's size in Yuan et al., USENIX ATC 2024.
model: {layers: 96, hidden: 12288, ffn: 32768, heads: 96, kv_heads: 96, vocab: 32004}
data: {context: 32768, step_tokens: 4194304}
optim: {lr: 6.0e-5, warmup_steps: 2000}
train: {steps: 250000}
