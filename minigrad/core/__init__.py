"""What every op uses: dispatch, dtype rules, argument validation and private PyTorch names."""
