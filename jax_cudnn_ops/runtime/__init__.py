"""What reaches the GPU: programs, the custom call, cuDNN graphs and kernel launches."""
