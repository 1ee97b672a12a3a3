"""megapack: a pipeline-parallel LLM trainer for documents of very uneven length."""
