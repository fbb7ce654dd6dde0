"""The commands for a machine that serves a bundle: predict, triton and doctor."""
