"""Images in a prompt: decoding them, the tokens that stand for them, and those tokens' embeddings."""
