"""Tiny Llamas made by transformers, and its loss as the reference."""

import torch

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def save_llama(folder, shard="1GB", dtype=torch.float32, **options):
    """Its weights are large enough for a wrong rotation to show in the loss."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 321}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes | heads | options, initializer_range=0.3)).to(dtype)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def load_llama(name):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def mean_loss(model, documents):
    """`documents` are pairs of token ids and labels, in transformers' manner. One runs at a time."""
    total = count = 0
    for tokens, labels in documents:
        if targets := sum(label != -100 for label in labels[1:]):
            total += targets * model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
            count += targets
    return total / count
