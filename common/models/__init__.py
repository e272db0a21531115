"""Everything around a model but its kernels: checkpoints, text, the generation loop, accuracy and peers."""
