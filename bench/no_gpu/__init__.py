"""What can be known of the zoo's models on a GPU when there is none."""
