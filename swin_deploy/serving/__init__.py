"""What the serving machine does with a bundle: predict, Triton, doctor."""
