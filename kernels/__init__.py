"""CUDA skeletons and the emitters that fill them. The rules decide; nothing here does."""
