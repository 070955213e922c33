"""The input gradient and the weight gradient, where they need more than a forward algorithm has."""
