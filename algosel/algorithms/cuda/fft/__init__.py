"""`fft`: large filters as products of spectra."""
