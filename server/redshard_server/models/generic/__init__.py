"""Any causal LM in Transformers, run through its attention interface on our paged cache."""
