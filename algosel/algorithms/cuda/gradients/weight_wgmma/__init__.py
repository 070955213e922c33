"""The weight gradient on Hopper."""
