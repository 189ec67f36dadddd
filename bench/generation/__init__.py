"""Generation: its speed beside llama.cpp and GenAI, and its tokens beside transformers."""
