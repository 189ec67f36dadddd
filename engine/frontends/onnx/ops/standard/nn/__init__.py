"""The layers of neural networks, and their quantised forms."""
