"""A model's files: fetching them, the tokenizer and chat template, and the model's size."""
