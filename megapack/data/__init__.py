"""Documents: from files to each step's tokens and targets."""
