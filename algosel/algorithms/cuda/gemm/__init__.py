"""What the algorithms that end in a matrix product share."""
