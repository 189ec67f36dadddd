"""What reads bytecode without running it."""
