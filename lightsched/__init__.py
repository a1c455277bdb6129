"""lightsched: fused tensor functions to fast CUDA kernels, by rule and with no tuning."""
