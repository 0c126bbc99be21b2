"""Published speech encoders and recognisers, in the layout of Hugging Face Transformers."""
