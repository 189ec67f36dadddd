"""Text from language models: a loop over a stream, with sampling, tokenising and chat templates."""
