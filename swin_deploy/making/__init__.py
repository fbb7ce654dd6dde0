"""What makes a bundle, with `exporters` and `calibration`. A server needs none of it but `verify`'s stored samples."""
