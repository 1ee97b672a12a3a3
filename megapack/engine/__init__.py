"""One rank of a step: the executor, what it holds between actions, and the optimiser step."""
