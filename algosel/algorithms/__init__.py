"""The convolution algorithms: `contract` says what one is, `registry` lists them."""
