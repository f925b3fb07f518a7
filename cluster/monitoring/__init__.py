"""Reports a live run to the terminal, Prometheus and Weights & Biases."""
