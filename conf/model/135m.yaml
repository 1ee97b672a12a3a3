# @package _global_
# SmolLM2-135M.
model: {layers: 30, hidden: 576, ffn: 1536, heads: 9, kv_heads: 3, vocab: 49152, tied: true, rope_theta: 100000}
data: {context: 8192, step_tokens: 524288}
optim: {lr: 1.0e-3, warmup_steps: 200}
train: {steps: 10000}
