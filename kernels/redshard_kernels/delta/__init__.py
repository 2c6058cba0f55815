"""The Gated DeltaNet: a short convolution, then a memory that each token corrects and reads."""
