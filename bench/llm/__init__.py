"""Language models through `generate`, beside llama.cpp."""
