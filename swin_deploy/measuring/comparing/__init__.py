"""`compare`: whether one bundle may replace another. Nothing here imports torch."""
