"""PyTensor graphs. Their named variables are the layers."""
