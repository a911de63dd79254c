"""Graph attention and convolution: irregular gathers."""
