"""What every layer shares: errors, files, text, tensors and shapes."""
